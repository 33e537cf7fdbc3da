"""Augmented temporal contrast beside reinforcement learning (Stooke et al. 2021, arXiv:2009.08319)."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core.declarations import Stage, setting
from rl_lightning.modules.addons.encoding import EncoderAddon
from rl_lightning.modules.addons.recent_frames import RecentFrames
from rl_lightning.nn import TemporalContrast, Views
from rl_lightning.training.addon import AddonHost
from rl_lightning.training.updates.targets import TargetUpdate

_HIDDEN_SIZES = (128,)


class ATC(EncoderAddon):
    """Trains the agent's convolutions as `ATCModule` does, with its own optimiser, frames and pace."""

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
    latent_size: int | None = setting(
        128,
        "of the codes that it contrasts, which a layer of its own makes from the convolutions. With None "
        "they are the agent's features, and it trains the whole encoder.",
        until="built",
    )
    reward_priority: float = setting(
        0.0,
        "a pair is drawn in proportion to 1 + reward_priority * R ** priority_exponent, where R sums the "
        "discounted sizes of the rewards that follow its first frame. Use it where rewards are rare.",
        low=0,
    )
    priority_exponent: float = setting(1.0, "see `reward_priority`.", low=0)
    priority_steps: int = setting(1, "how many rewards R sums, within the episode.")
    stop_gradient = setting(False, "only this trains the convolutions, and no loss of the agent's does.")

    shares_trunk = True
    settings_before = {4: {"latent_size": None}}  # noqa: RUF012

    @property
    def trains_encoder(self) -> bool:  # type: ignore[override]
        return self.latent_size is None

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
        self.contrast = TemporalContrast(self.encoder, _HIDDEN_SIZES, self.latent_size)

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
        totals = self._priorities(run.frames, starts, module.gamma).cumsum(0)
        for _ in range(int(run.owed)):
            drawn = torch.searchsorted(totals, totals[-1] * torch.rand(self.batch_size, dtype=totals.dtype))
            run.update.load(run.frames.pairs(starts[drawn]).to(module.device))
            run.update.step()
            run.follow()
            self.updates += 1
        run.owed %= 1

    def _priorities(self, frames: RecentFrames, starts: Tensor, gamma: float) -> Tensor:
        if not self.reward_priority:
            return torch.ones(len(starts), dtype=torch.float64)
        sizes = frames.rewards_after(starts, self.priority_steps, gamma).double()
        return 1 + self.reward_priority * sizes**self.priority_exponent

    def pair_losses(self, pairs: TensorDict) -> dict[str, Tensor]:
        earlier, later = (
            Views(self.shift)(self.encoder.layout, pairs[name]) for name in ("earlier", "later")
        )
        terms = self.contrast(self.contrast.codes(self.encoder, earlier), later)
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
        parts = [*([addon.encoder] if addon.trains_encoder else addon.encoder.trunk()), addon]
        weights = [weight for part in parts for weight in part.parameters()]
        self.optimizer = torch.optim.Adam(weights, addon.learning_rate)
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state or {}})
        self.update = module.add_side_update(addon.pair_losses, self.optimizer)
        self.follow = TargetUpdate(addon.contrast.target_networks(addon.encoder), addon.tau, module.compiles)
        self.frames = RecentFrames(addon.replay_capacity, addon.delta)
        self.env_steps, self.owed, self.horizon = module.env_steps, 0.0, module.source.plan.horizon
