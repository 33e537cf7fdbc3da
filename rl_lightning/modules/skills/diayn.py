"""Diversity is all you need (Eysenbach et al. 2019, arXiv:1802.06070)."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from tensordict import TensorDict
from torch import Tensor, nn

from rl_lightning.core import checks
from rl_lightning.core.checks import Count
from rl_lightning.core.contracts import DataNeeds
from rl_lightning.core.settings import BUILT
from rl_lightning.core.specs import Spec
from rl_lightning.modules.sac.module import SACModule
from rl_lightning.modules.skills.networks import StateVector
from rl_lightning.modules.skills.policy import SkillActor, SkillMixture, one_hot
from rl_lightning.nn.functional.values import value_of
from rl_lightning.nn.layers import relu_mlp
from rl_lightning.nn.policies.predict import PredictState


class DIAYNModule(SACModule):
    """Learns skills that a discriminator can tell apart by where they go. It takes SAC's arguments too.

    Args:
        n_skills: how many there are. Each episode has one, drawn uniformly.
        skill_coef: the weight of the reward log q(skill | state) - log p(skill), which is worked out anew for
            each minibatch.
        reward_scale: the weight of the env's reward.
        state_dims: the places in the flattened observation that make the state, such as [0, 1] for x and y.
            None is the whole observation.
    """

    policy: SkillActor

    def __init__(
        self,
        *,
        n_skills: Count = 4,
        skill_coef: float = 1.0,
        reward_scale: float = 0.0,
        state_dims: Sequence[int] | None = None,
        ent_coef: float | str = 0.1,
        **settings: Any,
    ) -> None:
        super().__init__(reward_scale=reward_scale, ent_coef=ent_coef, **settings)
        self.n_skills = self.latent_size = self.changeable("n_skills", n_skills, checks.count, until=BUILT)
        self.skill_coef = self.changeable("skill_coef", skill_coef, checks.number, 0)
        self.state_dims = self.changeable("state_dims", state_dims, checks.as_given, until=BUILT)

    def check_settings(self) -> None:
        super().check_settings()
        if self.n_step != 1:
            raise ValueError(f"{type(self).__name__} rewards one step at a time. Leave n_step at 1.")

    def apply_setting(self, name: str, value: Any) -> None:
        super().apply_setting(name, value)
        if name == "n_skills":
            self.latent_size = self.n_skills

    def data_needs(self) -> DataNeeds:
        replay = dataclasses.replace(
            self.replay_needs(), ratio=self.batch_size / 4, warmup_steps=1000, takes_stored_data=False
        )
        return DataNeeds(
            "rl_lightning/Plane-v0", num_envs=8, rollout_steps=1, total_steps=20_000, replay=replay
        )

    def make_actor(self, spec: Spec, sizes: Sequence[int]) -> SkillActor:
        return SkillActor(spec, self.make_encoder(spec), sizes, self.n_skills)

    def build_beside_critics(self, spec: Spec, sizes: Sequence[int]) -> None:
        reader = (
            self.make_encoder(spec)
            if self.state_dims is None
            else StateVector(spec.observations, self.state_dims)
        )
        self.discriminator = nn.Sequential(reader, relu_mlp(reader.size, sizes, self.n_skills))
        self.mixture = SkillMixture([self.policy])

    def playing_policy(self) -> SkillMixture:
        return self.mixture

    def choose_skill(self, skill: int | None) -> None:
        """Have evaluation, `predict`, exports and `collect` use this skill from now on. None draws again."""
        self.built_spec()
        if skill is not None and checks.count("skill", skill, 0) >= self.n_skills:
            raise ValueError(f"skill must be from 0 to {self.n_skills - 1}, not {skill}.")
        self.mixture.chosen.fill_(-1 if skill is None else int(skill))

    def predict(self, *args: Any, skill: int | None = None, **kwargs: Any) -> tuple[Any, PredictState | None]:
        """As `RLModule.predict`. With no `skill` it takes the first, or draws one if not `deterministic`."""
        if skill is None:
            return super().predict(*args, **kwargs)
        self.built_spec()
        before = self.mixture.chosen.clone()
        self.choose_skill(skill)
        try:
            return super().predict(*args, **kwargs)
        finally:
            self.mixture.chosen.copy_(before)

    def latent(self, batch: TensorDict) -> Tensor:
        return one_hot(batch["skill"], self.n_skills)

    def guess_skill(self, batch: TensorDict) -> Tensor:
        """The log-probability of each, given where the step led."""
        return self.discriminator(batch["next_observation"]).float().log_softmax(-1)

    def rewards(self, batch: TensorDict) -> Tensor:
        gain = value_of(self.guess_skill(batch), batch["skill"]) + math.log(self.n_skills)
        return super().rewards(batch) + self.skill_coef * gain

    def critic_losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        guess = self.guess_skill(batch)
        return super().critic_losses(batch, features) | {
            "discriminator": -value_of(guess, batch["skill"]).mean(),
            "train/accuracy": (guess.argmax(-1) == batch["skill"]).float().mean(),
        }
