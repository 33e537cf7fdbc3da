"""The one place that picks between `pytorch_lightning` and `lightning.pytorch`.

They reject each other's modules. `RL_LIGHTNING_PACKAGE` decides; else the one that is already imported;
else `pytorch_lightning`.
"""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rl_lightning.core import checks

_PACKAGES = ["pytorch_lightning", "lightning.pytorch"]


def _pick() -> str:
    if chosen := os.environ.get("RL_LIGHTNING_PACKAGE"):
        return checks.choice("RL_LIGHTNING_PACKAGE", chosen, _PACKAGES)
    return next((name for name in sys.modules if name in _PACKAGES), _PACKAGES[0])


def describe_mix(subject: str, ours: str, other: str) -> str:
    return (
        f"{subject} is from {other}, but rl_lightning is using {ours}, and the two packages reject each "
        f"other's objects. Put `import {other}` above every import of rl_lightning and {ours} (in a "
        f"notebook, restart the kernel), or set RL_LIGHTNING_PACKAGE={other}. Or take it from {ours}."
    )


class _MixedImports:
    """An import hook, since the other Trainer refuses a module without calling any code of the module's."""

    def __init__(self, ours: str, other: str) -> None:
        self._ours, self._other = ours, other
        self._checker = f"{other}.utilities.compile"

    def install(self) -> None:
        if self._checker in sys.modules:
            self._explain_in(sys.modules[self._checker])
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._checker:
            return None
        sys.meta_path = [each for each in sys.meta_path if each is not self]
        spec: Any = importlib.util.find_spec(name)
        self._loader, spec.loader = spec.loader, self
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._explain_in(module)

    def _explain_in(self, checker: ModuleType) -> None:
        stock_check = checker._check_mixed_imports

        def check(instance: object) -> None:
            if any(each.__module__.startswith("rl_lightning.") for each in type(instance).__mro__):
                raise TypeError(describe_mix("This Trainer", self._ours, self._other))
            stock_check(instance)

        vars(checker)["_check_mixed_imports"] = check


if TYPE_CHECKING:
    import pytorch_lightning as pl

    class Trainer(pl.Trainer):
        """With the attributes that Lightning's connectors set, and that its class does not declare."""

        callbacks: list[pl.Callback]
        datamodule: pl.LightningDataModule | None
        fast_dev_run: int
        limit_train_batches: int | float
        overfit_batches: int | float
        num_sanity_val_steps: int
        log_every_n_steps: int

else:
    pl = importlib.import_module(_pick())
    Trainer = pl.Trainer

OTHER_PACKAGE = next(name for name in _PACKAGES if name != pl.__name__)
_MixedImports(pl.__name__, OTHER_PACKAGE).install()

__all__ = ["OTHER_PACKAGE", "Trainer", "describe_mix", "pl"]
