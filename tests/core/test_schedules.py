import pytest

from rl_lightning.core.schedules import Schedule


def test_schedules():
    assert [Schedule("rate", "linear:1e-3:2e-4")(left) for left in (1, 0.5, 0)] == pytest.approx(
        [1e-3, 6e-4, 2e-4]
    )
    assert Schedule("rate", "3e-4")(0.3) == 3e-4
    assert Schedule("rate", lambda left: left**2)(0.5) == 0.25
    with pytest.raises(ValueError, match=r"rate\(0.5\) must be"):
        Schedule("rate", lambda left: -left)(0.5)
