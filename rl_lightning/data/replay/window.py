"""A replay that starts small and grows, so that it soon forgets the poor play at the start of a run."""

import math


def window_size(added: int, step: int) -> int:
    """How many of the newest rows are kept, once so many have been `added`.

    It is what a ring would hold that has `step` places at first, and gains as many each time that it has been
    written through. So it has k steps of rows once k (k + 1) / 2 have been added.
    """
    turns = (math.isqrt(8 * (added // step) + 1) - 1) // 2
    since = added - step * turns * (turns + 1) // 2
    return max(step, turns * step, since)
