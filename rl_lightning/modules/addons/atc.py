"""Augmented temporal contrast beside reinforcement learning (Stooke et al. 2021, arXiv:2009.08319)."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core.declarations import Stage, setting
from rl_lightning.modules.addons.encoding import EncoderAddon
from rl_lightning.nn import TemporalContrast, Views
from rl_lightning.training.addon import AddonHost
from rl_lightning.training.updates.targets import TargetUpdate

_HIDDEN_SIZES = (128,)
_EPISODE = 2**32


class ATC(EncoderAddon):
    """Trains the agent's encoder as `ATCModule` does, with its own optimiser, recent frames and pace."""

    updates_per_step: float = setting(
        0.02, "its updates for each env step. A number or a schedule.", low=0, scheduled=True
    )
    learning_rate: float = setting(1e-3, "Adam's.", low=0)
    batch_size: int = setting(128, "pairs in a minibatch, per rank.", low=2)
    replay_capacity: int = setting(
        10_000,
        "the most observations that it keeps, per rank. A resumed run starts with none.",
        until="training",
    )
    delta: int = setting(
        3, "the steps between a pair's frames, which are always of one episode.", until="training"
    )
    shift: int = setting(4, "the most pixels by which each picture is moved at random.", low=0)
    tau: float = setting(0.01, "how far each update moves the momentum encoder.", low=0, high=1)

    def after_settings(self) -> None:
        super().after_settings()
        self.updates = 0
        self._optimizer_state: dict[str, Any] | None = None
        self._run: _Run | None = None

    def settings_stage(self) -> Stage:
        return super().settings_stage() if self._run is None else Stage.TRAINING

    def apply_setting(self, name: str, value: Any) -> None:
        super().apply_setting(name, value)
        if (run := self._run) is not None:
            for schedule in self.schedules():
                schedule.require_horizon(run.horizon)
            run.optimizer.param_groups[0]["lr"], run.follow.tau = self.learning_rate, self.tau

    def attach(self, module: AddonHost) -> None:
        super().attach(module)
        self.contrast = TemporalContrast(self.encoder, _HIDDEN_SIZES)

    def begin(self, module: AddonHost) -> None:
        self._run = _Run(self, module, self.get_extra_state()["optimizer"])

    def end(self) -> None:
        self._optimizer_state, self._run = self.get_extra_state()["optimizer"], None

    def transform_collection(self, batch: TensorDict) -> TensorDict:
        assert self._run is not None
        self._run.frames.add(batch)
        return batch

    def learn(self, module: AddonHost) -> None:
        run = self._run
        assert run is not None
        run.owed += (module.env_steps - run.env_steps) * float(self.updates_per_step)
        run.env_steps = module.env_steps
        if run.owed < 1 or module.sum_over_ranks(not len(starts := run.frames.starts()))[0]:
            return
        for _ in range(int(run.owed)):
            run.update.load(
                run.frames.pairs(starts[torch.randint(len(starts), (self.batch_size,))]).to(module.device)
            )
            run.update.step()
            run.follow()
            self.updates += 1
        run.owed %= 1

    def pair_losses(self, pairs: TensorDict) -> dict[str, Tensor]:
        earlier, later = (
            Views(self.shift)(self.encoder.layout, pairs[name]) for name in ("earlier", "later")
        )
        terms = self.contrast(self.encoder.trainable_features(earlier), later)
        return {"atc": terms["contrast"], "train/atc_accuracy": terms["train/accuracy"]}

    def get_extra_state(self) -> dict[str, Any]:
        optimizer = self._optimizer_state if self._run is None else self._run.optimizer.state_dict()["state"]
        return {"updates": self.updates, "optimizer": optimizer}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.updates, self._optimizer_state = state["updates"], state["optimizer"]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_optimizer_state": self.get_extra_state()["optimizer"],
            "_run": None,
        }


class _Run:
    def __init__(self, addon: ATC, module: AddonHost, state: dict[str, Any] | None) -> None:
        self.optimizer = torch.optim.Adam(
            [*addon.encoder.parameters(), *addon.parameters()], addon.learning_rate
        )
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state or {}})
        self.update = module.add_side_update(addon.pair_losses, self.optimizer)
        self.follow = TargetUpdate({addon.contrast.target_encoder: addon.encoder}, addon.tau, module.compiles)
        self.frames = _RecentFrames(addon.replay_capacity, addon.delta)
        self.env_steps, self.owed, self.horizon = module.env_steps, 0.0, module.source.plan.horizon


class _RecentFrames:
    """A ring of `[T, B]` observations on the CPU. Stamps count up in an episode, and jump between."""

    def __init__(self, capacity: int, delta: int) -> None:
        self._capacity, self._delta, self._rows = capacity, delta, 0

    def add(self, batch: TensorDict) -> None:
        first, valid, frames = batch["first"].cpu(), batch["valid"].cpu(), batch.select("observation").cpu()
        if not self._rows:
            length = max(self._capacity // batch.shape[1], self._delta + 1)
            self._frames = frames[0].expand(length, batch.shape[1]).clone().contiguous()
            self._stamps = torch.full(self._frames.shape, -_EPISODE)
            self._latest = torch.zeros(batch.shape[1], dtype=torch.int64)
        stamps = self._latest + (valid * (1 + _EPISODE * first)).cumsum(0)
        kept = slice(-len(self._stamps), None)
        places = ((self._rows + torch.arange(len(batch))) % len(self._stamps))[kept]
        self._frames[places], self._stamps[places] = frames[kept], stamps.where(valid, -_EPISODE)[kept]
        self._latest, self._rows = stamps[-1], self._rows + len(batch)

    def starts(self) -> Tensor:
        """The `[N, 2]` places that have a partner."""
        return (self._stamps.roll(-self._delta, 0) == self._stamps + self._delta).nonzero()

    def pairs(self, starts: Tensor) -> TensorDict:
        row, column = starts.T[:, None]
        sides = {"earlier": row, "later": (row + self._delta) % len(self._stamps)}
        return TensorDict(
            {name: self._frames[rows, column]["observation"] for name, rows in sides.items()}, row.shape
        )
