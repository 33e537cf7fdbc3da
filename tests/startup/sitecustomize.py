"""For the many short processes that tests start, what `rl_lightning.core.startup` does for the command."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
