"""The one place that picks between `pytorch_lightning` and `lightning.pytorch`.

They reject each other's modules. `RL_LIGHTNING_PACKAGE` decides; else the one that is already imported;
else `pytorch_lightning`.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING

from rl_lightning.core import checks
from rl_lightning.training.lightning.mixed_imports import MixedImports

_PACKAGES = ["pytorch_lightning", "lightning.pytorch"]


def _pick() -> str:
    if chosen := os.environ.get("RL_LIGHTNING_PACKAGE"):
        return checks.choice("RL_LIGHTNING_PACKAGE", chosen, _PACKAGES)
    return next((name for name in sys.modules if name in _PACKAGES), _PACKAGES[0])


if TYPE_CHECKING:
    import pytorch_lightning as pl
else:
    pl = importlib.import_module(_pick())

Trainer = pl.Trainer
OTHER_PACKAGE = next(name for name in _PACKAGES if name != pl.__name__)
MixedImports(pl.__name__, OTHER_PACKAGE).install()

__all__ = ["OTHER_PACKAGE", "Trainer", "pl"]
