"""Collects any number of readings into curves of a bounded size."""

import math
from dataclasses import dataclass

from ec2ddp.metrics.readings import ACCURACY, LARGEST_VALUE, LOSS, Meaning, Reading, finite, meaning
from ec2ddp.metrics.text_files import LATEST_KEYS, SPEED

MOST_POINTS = 1000


@dataclass(frozen=True, slots=True)
class Point:
    """The mean of consecutive lines, placed at the last of them."""

    step: float
    seconds: float | None
    value: float
    highest: float
    steps_covered: float
    lines: int = 1

    def joined(self, later: "Point") -> "Point":
        covered = self.steps_covered + later.steps_covered
        mean = self.value + (later.value - self.value) * later.steps_covered / covered
        highest = max(self.highest, later.highest)
        return Point(later.step, later.seconds, mean, highest, covered, self.lines + later.lines)


class Curve:
    """One quantity over the steps. When it grows too long, neighbouring points are averaged."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.points: list[Point] = []
        self.last: float | None = None  # exact, and None if the last value was not finite
        self._lines_per_point = 1

    def add(self, step: float, seconds: float | None, value: float) -> None:
        points = self.points
        while points and points[-1].step >= step:  # a resumed run repeats steps, and its values count
            points.pop()
        point = Point(step, seconds, value, value, step - points[-1].step if points else max(step, 1))
        if points and points[-1].lines < self._lines_per_point:
            point = points.pop().joined(point)
        points.append(point)
        self.last = value
        if len(points) > MOST_POINTS:
            pairs = zip(points[:-1:2], points[1::2], strict=True)
            self.points = [*(first.joined(second) for first, second in pairs), point]
            self._lines_per_point *= 2

    def mean(self) -> float | None:
        covered = sum(point.steps_covered for point in self.points)
        return sum(point.value * point.steps_covered for point in self.points) / covered if covered else None


class Metrics:
    """A run's curves. Of several tags for one quantity, it keeps the best so far."""

    def __init__(self, has_own_steps: bool = False) -> None:
        """`has_own_steps` is for metrics.jsonl, where the last step comes as a reading or is unknown."""
        self.loss, self.accuracy = Curve(), Curve()
        self.pace = Curve()  # Seconds per sample: unlike samples per second, it can be averaged over steps.
        self.latest: dict[str, float] = {}
        self.notes: list[str] = []
        self.unreadable = self.not_finite = 0
        self._best: dict[str, Meaning] = {}
        self._began: float | None = None
        self._has_own_steps = has_own_steps

    def add(self, reading: Reading | None, split: str) -> None:
        if not reading:
            self.unreadable += 1
        elif reading.tag in LATEST_KEYS:
            self.latest[reading.tag] = reading.value
        elif reading.tag == SPEED:
            if math.isnan(reading.value) or reading.value > 1 / LARGEST_VALUE:
                self._plot(self.pace, reading._replace(value=1 / reading.value))
        elif (meant := meaning(reading.tag, split)) and meant <= self._best.setdefault(meant.quantity, meant):
            curve = self.accuracy if meant.quantity == ACCURACY else self.loss
            if meant < self._best[meant.quantity]:
                self._best[meant.quantity] = meant
                curve.clear()
            # Accuracy may be counted in epochs.
            if not self._has_own_steps and (curve is self.loss or LOSS not in self._best):
                self.latest["step"] = reading.step
            self._plot(curve, reading)

    def _plot(self, curve: Curve, reading: Reading) -> None:
        seconds = self.latest.get("seconds")
        if now := finite(reading.wall_time):
            self._began = self._began or now
            seconds = max(0, now - self._began)
        if math.isnan(reading.value):
            self.not_finite += 1
            curve.last = None
        else:
            curve.add(reading.step, seconds, reading.value)

    @property
    def best_accuracy(self) -> float | None:
        best = max((point.highest for point in self.accuracy.points), default=None)
        return None if best is None else self.as_fraction(best)

    def as_fraction(self, accuracy: float) -> float:
        """Converts from percent, if the script has ever reported more than 1."""
        return accuracy / 100 if any(point.highest > 1 for point in self.accuracy.points) else accuracy
