"""Seeds of tests/lab/chaos.py: each layout, on either market and on both, attended and unattended."""

import pytest

from tests.lab.chaos import Chaos, Markets, Unattended

pytestmark = pytest.mark.soak

FAULTS_EACH = 4


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        (Chaos, 0),
        (Unattended, 5),
        (Chaos, 6),
        (Chaos, 7),
        (Chaos, 1),
        (Unattended, 4),
        (Markets, 0),
        (Markets, 1),
    ],
)
def test_no_fault_loses_or_mixes_work(lab, kind, seed):
    chaos = kind(lab, seed)
    for _ in range(FAULTS_EACH):
        chaos.strike()
    chaos.finish()
