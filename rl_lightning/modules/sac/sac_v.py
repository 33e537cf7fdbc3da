"""The first soft actor-critic (Haarnoja et al. 2018, arXiv:1801.01290), and VIREL (Fellows et al. 2019,
arXiv:1811.01132)."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_lightning.core import checks
from rl_lightning.core.policy import acting_mode
from rl_lightning.core.specs import Spec
from rl_lightning.modules.sac.module import SACModule, soft_value
from rl_lightning.nn.layers import relu_mlp, target_copy

_RESIDUAL_RATE = 0.01


class SACVModule(SACModule):
    """Q bootstraps from a slow copy of a network for V, and not from its own. It takes SAC's arguments."""

    def __init__(self, *, ent_coef: float | str = 0.2, **settings: Any) -> None:
        super().__init__(ent_coef=ent_coef, **settings)

    def build_beside_critics(self, spec: Spec, sizes: Sequence[int]) -> None:
        self.value = nn.Sequential(self.critics.encoder, relu_mlp(self.critics.encoder.size, sizes, 1))

    def make_targets(self) -> dict[nn.Module, nn.Module]:
        self.target_value = target_copy(self.value)
        return {self.target_value: self.value}

    def next_value(self, batch: TensorDict, latent: Tensor | None) -> Tensor:
        return self.target_value(batch["next_observation"]).float().squeeze(-1)

    def temperature_in_value(self) -> Tensor | float:
        return self.temperature()

    def critic_losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        with acting_mode(self):
            own = self.policy.encoder(batch["observation"])
            target, _ = soft_value(self.policy, own, self.critics, features, self.temperature_in_value())
        error = self.value[1](features).float().squeeze(-1) - target
        return super().critic_losses(batch, features) | {
            "value": 0.5 * (batch["weight"] * error.square()).mean()
        }


class VIRELModule(SACVModule):
    """Entropy is in the actor's loss only, so Q estimates the plain return. It takes SAC's arguments too.

    Args:
        residual_scale: makes the entropy's weight this times a running mean of the squared Bellman residual,
            in place of `ent_coef`, so that the policy sharpens as the critics become sure.
    """

    residual: Tensor

    def __init__(self, *, residual_scale: float | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        self.residual_scale = self.changeable("residual_scale", residual_scale, checks.optional_positive)
        self.register_buffer("residual", torch.tensor(self._first_residual()))

    def check_settings(self) -> None:
        super().check_settings()
        self._refuse_two_weights(self.tunes_temperature)

    def apply_setting(self, name: str, value: Any) -> None:
        super().apply_setting(name, value)
        if name == "ent_coef" or (name == "residual_scale" and not self.updates):
            self.residual.fill_(self._first_residual())

    def _restart_temperature(self, is_tuned: bool) -> None:
        self._refuse_two_weights(is_tuned)
        super()._restart_temperature(is_tuned)

    def _refuse_two_weights(self, is_tuned: bool) -> None:
        if self.residual_scale and is_tuned:
            raise ValueError("ent_coef='auto' and residual_scale both set the entropy's weight. Drop one.")

    def _first_residual(self) -> float:
        return self.ent_coef / (self.residual_scale or 1)

    def temperature(self) -> Tensor | float:
        return self.residual_scale * self.residual if self.residual_scale else super().temperature()

    def temperature_in_value(self) -> float:
        return 0.0

    def critic_losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        terms = super().critic_losses(batch, features)
        if self.residual_scale:
            self.residual.lerp_(2 * terms["critic"].detach() / self.n_critics, _RESIDUAL_RATE)
            terms["train/temperature"] = self.residual_scale * self.residual
        return terms
