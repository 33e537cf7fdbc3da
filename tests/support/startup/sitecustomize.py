"""A quicker start and end for the processes that tests start, as in `rl_lightning.experiments.startup`."""

import atexit
import gc
import sys
import types

gc.set_threshold(200_000)
atexit.register(gc.freeze)

# Where SciPy is installed, Lightning's import of torchmetrics spends a second on this, for audio metrics.
sys.modules["scipy.signal"] = types.SimpleNamespace(hamming=None)
