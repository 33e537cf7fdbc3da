"""Augmented temporal contrast beside reinforcement learning (Stooke et al. 2021, arXiv:2009.08319)."""

from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core import checks
from rl_lightning.core.checks import Count
from rl_lightning.core.schedules import Schedule, ScheduleLike
from rl_lightning.core.settings import TRAINING, Stage
from rl_lightning.modules.addons.encoding import EncoderAddon
from rl_lightning.modules.addons.views import changeable_views, follow_views
from rl_lightning.nn.latents import TemporalContrast
from rl_lightning.training.updates.targets import TargetUpdate

if TYPE_CHECKING:
    from rl_lightning.training.module import RLModule

_HIDDEN_SIZES = (128,)
_EPISODE = 2**32


class ATC(EncoderAddon):
    """Trains the agent's encoder as `ATCModule` does, with an optimiser, recent frames and a pace of its own.

    Args:
        updates_per_step: its updates for each env step. A number or a schedule.
        stop_gradient: only this trains the encoder, and no loss of the agent's does.
        learning_rate: Adam's.
        batch_size: pairs in a minibatch, per rank.
        replay_capacity: the most observations that it keeps, per rank. A resumed run starts with none.
        delta: the steps between a pair's frames, which are always of one episode.
        shift: the most pixels by which each picture is moved at random.
        tau: how far each update moves the momentum encoder.
    """

    def __init__(
        self,
        *,
        updates_per_step: ScheduleLike = 0.02,
        stop_gradient: bool = False,
        learning_rate: float = 1e-3,
        batch_size: Count = 128,
        replay_capacity: Count = 10_000,
        delta: Count = 3,
        shift: Count = 4,
        tau: float = 0.01,
    ) -> None:
        super().__init__(stop_gradient)
        self.updates_per_step = self.changeable("updates_per_step", updates_per_step, Schedule)
        self.learning_rate = self.changeable("learning_rate", learning_rate, checks.number, 0)
        self.batch_size = self.changeable("batch_size", batch_size, checks.count, 2)
        self.replay_capacity = self.changeable(
            "replay_capacity", replay_capacity, checks.count, until=TRAINING
        )
        self.delta = self.changeable("delta", delta, checks.count, until=TRAINING)
        self.views = changeable_views(self, shift=shift)
        self.tau = self.changeable("tau", tau, checks.number, 0, 1)
        self.updates = 0
        self._optimizer_state: dict[str, Any] | None = None
        self._run: _Run | None = None

    def settings_stage(self) -> Stage:
        return super().settings_stage() if self._run is None else TRAINING

    def apply_setting(self, name: str, value: Any) -> None:
        super().apply_setting(name, value)
        follow_views(self, name)
        if (run := self._run) is not None:
            self.updates_per_step.require_horizon(run.horizon)
            run.optimizer.param_groups[0]["lr"], run.follow.tau = self.learning_rate, self.tau

    def attach(self, module: "RLModule") -> None:
        super().attach(module)
        self.contrast = TemporalContrast(self.encoder, _HIDDEN_SIZES)

    def schedules(self) -> list[Schedule]:
        return [self.updates_per_step]

    def begin(self, module: "RLModule") -> None:
        self._run = _Run(self, module, self.get_extra_state()["optimizer"])

    def end(self) -> None:
        self._optimizer_state, self._run = self.get_extra_state()["optimizer"], None

    def transform_collection(self, batch: TensorDict) -> TensorDict:
        assert self._run is not None
        self._run.frames.add(batch)
        return batch

    def learn(self, module: "RLModule") -> None:
        run = self._run
        assert run is not None
        run.owed += (module.env_steps - run.env_steps) * self.updates_per_step(module.remaining)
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
        earlier, later = (self.views(self.encoder.layout, pairs[name]) for name in ("earlier", "later"))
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
    def __init__(self, addon: ATC, module: "RLModule", state: dict[str, Any] | None) -> None:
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
