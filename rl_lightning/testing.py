"""`check_module`: the checks that every algorithm must pass, for one of your own."""

import copy
import pickle
import tempfile
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.callbacks import AsyncThrottle, Evaluation, Snapshot
from rl_lightning.compiler.toolchain import compiler_problem
from rl_lightning.core.specs import Spec
from rl_lightning.datamodules.sampler import SamplerDataModule
from rl_lightning.training.addon import Addon
from rl_lightning.training.lightning_package import pl
from rl_lightning.training.module import RLModule

__all__ = ["check_module"]

_STEPS = 96
_APPLIED_BY_THE_ALGORITHM = {"gamma", "hidden_sizes"}


def check_module(
    module_class: type[RLModule],
    /,
    *,
    data: dict[str, Any] | None = None,
    compiles: bool = True,
    sometimes_unused: Collection[str] = (),
    **settings: Any,
) -> None:
    """Train an algorithm for a few steps in several ways, and raise an AssertionError if it breaks a rule.

    It must train, act within the action space and any masks, and read its settings. One seed must give one
    run, whether or not that is evaluated. Its checkpoint must load and resume. Addons must take effect, holes
    in a rollout must not, its policy must work in a worker, and its compiled update must equal the eager one.
    Whether it learns a task is not checked.

    Args:
        data: arguments for the `SamplerDataModule`, such as `env`. By default the env is the module's own.
        compiles: False for an algorithm whose update is meant to run eagerly.
        sometimes_unused: settings that it need not read, given the other settings and this env.
        settings: for the module. Small networks and minibatches make the checks quick.
    """
    if not (isinstance(module_class, type) and issubclass(module_class, RLModule)):
        raise TypeError(f"check_module takes a subclass of rl_lightning.RLModule, not {module_class!r}.")
    with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng(devices=[]):
        checks = _Checks(module_class, settings, data or {}, Path(folder))
        checks.training(sometimes_unused)
        checks.repeating()
        checks.storing()
        checks.addons()
        if checks.replay is None:
            checks.holes()
        checks.workers()
        if compiles and compiler_problem() is None:
            checks.compiling()


class _Watch(pl.Callback):
    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.start, self._earlier_changes = _tensors(module), _changes(module)

    def on_train_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, *_: Any) -> None:
        self._earlier_changes = _changes(module)

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        assert isinstance(module, RLModule)
        self.last_changes = _changes(module) - self._earlier_changes
        self.is_compiled = bool(module.active_updates) and all(
            each.is_compiled for each in module.active_updates
        )


def _changes(module: pl.LightningModule) -> Counter[str]:
    assert isinstance(module, RLModule)
    return sum((update.changes for update in module.active_updates), Counter())


class _Probe(Addon):
    """Its loss can only be 2 if both of its transforms have been applied."""

    def build(self, spec: Spec, feature_size: int) -> None:
        self.head = torch.nn.Linear(feature_size, 1)

    def transform_collection(self, batch: TensorDict) -> TensorDict:
        return batch.set("probe", torch.ones_like(batch["reward"]))

    def transform_minibatch(self, batch: TensorDict) -> TensorDict:
        return batch.set("probe", 2 * batch["probe"]) if "probe" in batch else batch

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        probe = batch["probe"].mean() if "probe" in batch else features.new_zeros(())
        return {"probe_fit": (self.head(features) - 1).square().mean(), "probe": probe}


class _Holes(Addon):
    """Makes the last env's steps holes, with a reward that must not matter."""

    def __init__(self, reward: float) -> None:
        super().__init__()
        self.reward = reward

    def transform_collection(self, batch: TensorDict) -> TensorDict:
        valid = batch["valid"].clone()
        valid[:, -1] = False
        return batch.update({"valid": valid, "reward": batch["reward"].where(valid, self.reward)})


class _Checks:
    def __init__(
        self, kind: type[RLModule], settings: dict[str, Any], data: dict[str, Any], folder: Path
    ) -> None:
        self._kind, self._settings, self._folder = kind, settings, folder
        self.replay = self._module().data_needs().replay
        self._data: dict[str, Any] = {
            "num_envs": 2,
            "rollout_steps": 4,
            "total_steps": _STEPS,
            "sampler": "serial",
            "seed": 0,
        }
        if self.replay is not None:
            self._data |= {"warmup_steps": 32, "replay_ratio": self.replay.samples_per_update / 4}
        self._data |= data

    def training(self, sometimes_unused: Collection[str]) -> None:
        read, watch = set(), _Watch()

        def noting(module: Any, name: str) -> Any:
            read.add(name)
            return self._kind.__getattribute__(module, name)

        module = self._module(type(self._kind.__name__, (self._kind,), {"__getattribute__": noting}))
        self._first = self._fit(module, watch, Snapshot(dirpath=self._folder / "first"))
        self._require(
            module.updates > 0, "has made no update. `learn` must add a rollout's to `self.updates`"
        )
        moved = [name for name, each in module.named_parameters() if not each.equal(watch.start[name])]
        self._require(bool(moved), "has changed no weight in training")
        ours = [each for each in self._kind.__mro__ if each.__module__.startswith("rl_lightning.training.")]
        inherited = ours[0].declared_settings.keys() - _APPLIED_BY_THE_ALGORITHM  # type: ignore[attr-defined]
        for name, each in self._kind.declared_settings.items():
            self._require(
                (each.attribute or name) in read or name in {*inherited, *sometimes_unused},
                f"accepts {name} and never reads it. Use it, or list it in the class's `omits`",
            )
        spec = module.built_spec()
        for deterministic in (True, False):
            action = self._predict(module, deterministic)
            self._require(spec.action_space.contains(action), f"gave {action}, not in {spec.action_space}")
        if module.saw_masks and isinstance(spec.action_space, spaces.Discrete):
            for index, only in enumerate(np.eye(spec.action_space.n, dtype=bool)):
                actions = {self._predict(module, each, only) for each in (True, False)}
                self._require(
                    actions == {spec.action_space.start + index},
                    "takes actions that the env's mask forbids. Its policy must heed `step.action_mask`",
                )

    def repeating(self) -> None:
        evaluated = self._fit(
            self._module(), Evaluation(episodes=1, deterministic=False, max_episode_steps=8)
        )
        self._require(
            _are_close(evaluated, self._first),
            "gives two results for one seed. Draw from torch's or NumPy's global generator in learning, and "
            "from `step.noise` in acting, and let acting change nothing",
        )

    def storing(self) -> None:
        path, first, watch = self._folder / "first/last.ckpt", self._first, _Watch()
        loaded = self._kind.load_from_checkpoint(path, **self._settings)
        self._require(
            _are_close(loaded, first) and repr(self._predict(loaded)) == repr(self._predict(first)),
            "acts differently once it is loaded. Keep what changes in a run in parameters or buffers",
        )
        self._require(
            _are_close(pickle.loads(cloudpickle.dumps(loaded)), copy.deepcopy(loaded)), "cannot be copied"
        )
        again = Snapshot(dirpath=path.parent)
        resumed = self._fit(self._module(), watch, again, total_steps=2 * first.env_steps, ckpt_path=path)
        self._require(
            _are_close(watch.start, first) and resumed.updates > first.updates,
            "does not go on from its checkpoint. `make_updates` must leave the networks as they are",
        )

    def addons(self) -> None:
        watch = _Watch()
        module = self._fit(self._module(addons=[_Probe()], normalize_observations=True), watch)
        self._require(
            module.step_metrics.get("loss/probe") == 2
            and not module.addons[0].head.bias.equal(watch.start["addons.0.head.bias"]),
            "does not apply its addons. Learn through the updates of `add_update`, from all fields of a "
            "batch",
        )

    def holes(self) -> None:
        one, other = (self._fit(self._module(addons=[_Holes(reward)])) for reward in (0, 100))
        self._require(
            _are_close(one, other), "learns from rows that are not `valid`. Take each mean with `masked_mean`"
        )

    def workers(self) -> None:
        module = self._fit(self._module(), AsyncThrottle(), sampler="parallel", num_workers=1)
        self._require(module.updates > 0, "makes no update when a worker collects")

    def compiling(self) -> None:
        # With its usual eps, Adam turns a rounding error in a gradient near 0 into a whole step.
        options = self._module().optimizer_kwargs or {}
        has_eps = self._module().optimizer_factory in (
            torch.optim.Adam,
            torch.optim.AdamW,
            torch.optim.RMSprop,
        )
        steady: dict[str, Any] = {"optimizer_kwargs": options | {"eps": 1e-3}} if has_eps else {}
        watch = _Watch()
        compiled = self._fit(self._module(compiled=True, **steady), watch)
        self._require(
            watch.is_compiled,
            "runs an update eagerly, for the reason that has been logged. If it is meant to, pass "
            "compiles=False",
        )
        self._require(
            not watch.last_changes,
            f"is compiled again and again, because its loss can reach {', '.join(watch.last_changes)}. Keep "
            "what changes in a buffer, and update that in place",
        )
        eager = self._fit(self._module(**steady))
        self._require(_are_close(compiled, eager, 1e-3), "gives other weights when it is compiled")

    def _module(self, kind: Callable[..., RLModule] | None = None, **changes: Any) -> RLModule:
        return (kind or self._kind)(**copy.deepcopy(self._settings) | {"compiled": False} | changes)

    def _fit(
        self, module: RLModule, *callbacks: pl.Callback, ckpt_path: Path | None = None, **data: Any
    ) -> RLModule:
        trainer = pl.Trainer(
            accelerator="cpu",
            callbacks=list(callbacks),
            default_root_dir=self._folder,
            logger=False,
            enable_checkpointing=any(isinstance(each, Snapshot) for each in callbacks),
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        trainer.fit(module, SamplerDataModule(**self._data | data), ckpt_path=ckpt_path)
        return module

    def _predict(self, module: RLModule, deterministic: bool = True, mask: Any = True) -> Any:
        space = copy.deepcopy(module.built_spec().observation_space)
        space.seed(0)
        return module.predict(space.sample(), deterministic=deterministic, action_mask=mask)[0]

    def _require(self, holds: bool, fault: str) -> None:
        if not holds:
            raise AssertionError(f"{self._kind.__name__} {fault}.")


def _tensors(module: torch.nn.Module | dict[str, Tensor]) -> dict[str, Tensor]:
    state = module if isinstance(module, dict) else module.state_dict()
    return {name: each.clone() for name, each in state.items() if isinstance(each, Tensor)}


def _are_close(one: Any, other: Any, tolerance: float = 0.0) -> bool:
    first, second = _tensors(one), _tensors(other)
    return first.keys() == second.keys() and all(
        torch.allclose(first[name], second[name], tolerance, tolerance) for name in first
    )
