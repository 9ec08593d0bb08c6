"""Collects any number of readings into curves of a bounded size."""

import math
from dataclasses import dataclass

from ec2ddp.metrics.readings import (
    ACCURACY,
    LARGEST_VALUE,
    LOSS,
    Meaning,
    Reading,
    finite,
    meaning,
    prominence,
    with_split,
)
from ec2ddp.metrics.text_files import LATEST_KEYS, SPEED

MOST_POINTS, MOST_TAGS = 1000, 200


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
        self.points: list[Point] = []
        self.last: float | None = None  # exact, and None if the last value was not finite
        self.last_step = 0.0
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

    def values(self) -> list[tuple[float, float]]:
        """Each step and its value. The last is exact, and NaN if it was not finite."""
        pairs = [(point.step, point.value) for point in self.points]
        if pairs and self.last is not None:
            return [*pairs[:-1], (pairs[-1][0], self.last)]
        return [*pairs, (self.last_step, math.nan)]

    def mean(self) -> float | None:
        covered = sum(point.steps_covered for point in self.points)
        return sum(point.value * point.steps_covered for point in self.points) / covered if covered else None


class Metrics:
    """A run's curves by tag. Of several tags that may be its loss or its accuracy, the best counts."""

    def __init__(self, has_own_steps: bool = False) -> None:
        """`has_own_steps` is for metrics.jsonl, where the last step comes as a reading or is unknown."""
        self.curves: dict[str, Curve] = {}
        self.pace = Curve()  # Seconds per sample: unlike samples per second, it can be averaged over steps.
        self.latest: dict[str, float] = {}
        self.notes: list[str] = []
        self.unreadable = self.not_finite = 0
        self.has_too_many = False
        self._best: dict[str, tuple[Meaning, str]] = {}
        self._began: float | None = None
        self._has_own_steps = has_own_steps

    @property
    def loss(self) -> Curve:
        return self.curves[self._best[LOSS][1]] if LOSS in self._best else Curve()

    @property
    def accuracy(self) -> Curve:
        return self.curves[self._best[ACCURACY][1]] if ACCURACY in self._best else Curve()

    def add(self, reading: Reading | None, split: str) -> None:
        if not reading:
            self.unreadable += 1
        elif reading.tag in LATEST_KEYS:
            self.latest[reading.tag] = reading.value
        elif reading.tag == SPEED:
            if math.isnan(reading.value) or reading.value > 1 / LARGEST_VALUE:
                self._plot(self.pace, reading._replace(value=1 / reading.value))
        elif curve := self._curve_of(reading.tag, split):
            self._plot(curve, reading)
            # Other values may be counted in epochs.
            if not self._has_own_steps and (LOSS not in self._best or curve is self.loss):
                self.latest["step"] = reading.step

    def _curve_of(self, tag: str, split: str) -> Curve | None:
        if (name := with_split(tag, split)) not in self.curves:
            meant = meaning(tag, split)
            if meant and (meant, name) <= self._best.get(meant.quantity, (meant, name)):
                self._best[meant.quantity] = (meant, name)
            elif len(self.curves) >= MOST_TAGS:
                self.has_too_many = True
                return None
            self.curves[name] = Curve()
        return self.curves[name]

    def _plot(self, curve: Curve, reading: Reading) -> None:
        seconds = self.latest.get("seconds")
        if now := finite(reading.wall_time):
            self._began = self._began or now
            seconds = max(0, now - self._began)
        if math.isnan(reading.value):
            self.not_finite += 1
            curve.last, curve.last_step = None, reading.step
        else:
            curve.add(reading.step, seconds, reading.value)

    def values(self) -> dict[str, list[tuple[float, float]]]:
        """Every curve by its tag, those of validation first."""
        found = {tag: curve.values() for tag, curve in self.curves.items()}
        if self.pace.points:
            found[SPEED] = [(step, 1 / pace) for step, pace in self.pace.values()]
        return {tag: found[tag] for tag in sorted(found, key=prominence)}

    @property
    def best_accuracy(self) -> float | None:
        best = max((point.highest for point in self.accuracy.points), default=None)
        return None if best is None else self.as_fraction(best)

    def as_fraction(self, accuracy: float) -> float:
        """Converts from percent, if the script has ever reported more than 1."""
        return accuracy / 100 if any(point.highest > 1 for point in self.accuracy.points) else accuracy
