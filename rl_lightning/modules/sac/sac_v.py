"""The first soft actor-critic (Haarnoja et al. 2018, arXiv:1801.01290), and VIREL (Fellows et al. 2019,
arXiv:1811.01132). In both, Q bootstraps from a slow copy of a network for V, and not from its own."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_lightning.core import checks
from rl_lightning.core.declarations import setting
from rl_lightning.modules.sac.losses import bellman_terms, soft_value
from rl_lightning.modules.sac.module import SACModule
from rl_lightning.nn import Spec, SquashedActor, acting_mode, mlp, require_bounded_box, target_copy

_RESIDUAL_RATE = 0.01


class SACVModule(SACModule):
    """SAC as first published, with a network for V."""

    ent_coef = 0.2

    value: nn.Sequential
    target_value: nn.Sequential

    def build_actor_and_critics(self, spec: Spec, sizes: Sequence[int]) -> None:
        _build(self, spec, sizes)

    def target_networks(self) -> dict[nn.Module, nn.Module]:
        return {self.target_value: self.value}

    def critic_losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        return _q_and_v_losses(self, batch, features, self.entropy_weight())


class VIRELModule(SACModule):
    """SAC with a network for V, and entropy in the actor's loss only, so Q estimates the plain return."""

    residual_scale: float | None = setting(
        None,
        "makes the entropy's weight this times a running mean of the squared Bellman residual, which starts "
        "from `ent_coef`, so that the policy sharpens as the critics become sure.",
        check=checks.optional_positive,
    )
    ent_coef = 0.2

    value: nn.Sequential
    target_value: nn.Sequential
    residual: Tensor

    def check_settings(self) -> None:
        is_scheduled = any(each.name == "ent_coef" for each in self.schedules())
        if self.residual_scale and (is_scheduled or isinstance(self.ent_coef, str)):
            raise ValueError(
                "residual_scale and an ent_coef that is tuned or scheduled both set the entropy's weight. "
                "Drop one."
            )

    def apply_setting(self, name: str, value: Any) -> None:
        super().apply_setting(name, value)
        if self.spec is not None and (name == "ent_coef" or (name == "residual_scale" and not self.updates)):
            self.residual.fill_(self._first_residual())

    def _first_residual(self) -> float:
        start = self.ent_coef if isinstance(self.ent_coef, float | Tensor) else 1.0
        return float(start) / (self.residual_scale or 1)

    def build_actor_and_critics(self, spec: Spec, sizes: Sequence[int]) -> None:
        _build(self, spec, sizes)
        self.register_buffer("residual", torch.tensor(self._first_residual()))

    def target_networks(self) -> dict[nn.Module, nn.Module]:
        return {self.target_value: self.value}

    def entropy_weight(self) -> Tensor | float:
        return self.residual_scale * self.residual if self.residual_scale else super().entropy_weight()

    def critic_losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        terms = _q_and_v_losses(self, batch, features, 0.0)
        if self.residual_scale:
            self.residual.lerp_(2 * terms["critic"].detach() / self.n_critics, _RESIDUAL_RATE)
            terms["train/temperature"] = self.residual_scale * self.residual
        return terms


def _build(module: SACVModule | VIRELModule, spec: Spec, sizes: Sequence[int]) -> None:
    require_bounded_box(module, spec)
    module.policy = SquashedActor(spec, module.make_encoder(spec), sizes, module.activation_fn)
    module.critics = module.make_critics(spec, sizes)
    head = mlp(module.critics.encoder.size, module.critic_sizes(sizes), 1, module.activation_fn)
    module.value = nn.Sequential(module.critics.encoder, head)
    module.target_value = target_copy(module.value)


def _q_and_v_losses(
    module: SACVModule | VIRELModule, batch: TensorDict, features: Tensor, temperature: Tensor | float
) -> dict[str, Tensor]:
    """`temperature` is the weight of entropy in V."""
    actor, critics = module.policy, module.critics
    with acting_mode(module):
        value, _ = soft_value(actor, actor.encoder(batch["observation"]), critics, features, temperature)
        future = module.target_value(batch["next_observation"]).float().squeeze(-1)
        target = module.reward_scale * batch["reward"] + batch["discount"] * future
    error = module.value[1](features).float().squeeze(-1) - value
    terms = bellman_terms(batch, actor, critics, features, target)
    return terms | {"value": 0.5 * (batch["weight"] * error.square()).mean()}
