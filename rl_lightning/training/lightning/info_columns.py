"""Which keys of envs' `info` get a column in the log."""

from collections import defaultdict
from collections.abc import Mapping

from rl_lightning.core.notices import logger

_FEWEST_STEPS_TO_JUDGE = 16


class InfoColumns:
    """An env may name keys after an order or a step, and each would add a column for good.

    So there is room for many keys that come at most steps, and for a few others: some that have come in two
    rows running, and some that are new. Keys that came equally often get in together or not at all.
    """

    def __init__(self) -> None:
        self._columns: set[str] = set()
        self._room = {"regular": 500, "returning": 50, "new": 50}
        self._left_out: set[str] = set()
        self._has_warned = False

    def means(self, totals: Mapping[str, list[float]], steps: int) -> dict[str, float]:
        """From the sum and the count of each key over `steps` env steps."""
        tiers = defaultdict(list)
        for key in totals.keys() - self._columns:
            count = totals[key][1]
            is_regular = 2 * count >= steps >= _FEWEST_STEPS_TO_JUDGE
            kind = "regular" if is_regular else "returning" if key in self._left_out else "new"
            tiers[count, key.startswith("final/"), kind].append(key)
        for (*_, kind), keys in sorted(tiers.items(), reverse=True):
            if len(keys) <= self._room[kind]:
                self._room[kind] -= len(keys)
                self._columns.update(keys)
        self._left_out = totals.keys() - self._columns
        if self._left_out and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"The env's info has many keys that seldom come again, such as {min(self._left_out)!r}. "
                "Those are not logged."
            )
        return {
            f"info/{key}": total / count for key, (total, count) in totals.items() if key in self._columns
        }
