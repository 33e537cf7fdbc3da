"""State marginal matching (Lee et al. 2019, arXiv:1906.05274)."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core import checks
from rl_lightning.core.checks import Count
from rl_lightning.core.contracts import DataNeeds
from rl_lightning.core.settings import BUILT
from rl_lightning.core.specs import Spec
from rl_lightning.modules.skills.diayn import DIAYNModule
from rl_lightning.modules.skills.networks import DensityVAE, Histogram, StateVector
from rl_lightning.modules.skills.policy import SkillMixture
from rl_lightning.nn.layers import target_copy


class SMMModule(DIAYNModule):
    """Spreads its visits as a target density p* says. The env's reward is log p*, up to a constant.

    It adds -log q(state | skill) to DIAYN's reward, and takes that module's arguments too.

    Args:
        density: the model q: "vae", or "histogram" for a few bounded numbers.
        n_bins: how finely it resolves each of the state's numbers.
        density_coef: the weight of its reward.
        history: outside training, each episode draws from the policy and this many earlier copies. One
            policy chases the gaps that the last ones left, so it is their mixture that matches the target.
        history_interval: updates between those copies.
        success_return: outside training, an episode that earns more has succeeded, and skills are drawn in
            proportion to their share of successes in that env. None draws them evenly.
        adaptation_episodes: evaluation plays this many before the one that counts.
    """

    def __init__(
        self,
        *,
        density: str = "vae",
        n_bins: Count = 16,
        density_coef: float = 1.0,
        history: Count = 9,
        history_interval: Count = 500,
        success_return: float | None = None,
        adaptation_episodes: Count = 0,
        reward_scale: float = 1.0,
        **settings: Any,
    ) -> None:
        super().__init__(reward_scale=reward_scale, **settings)
        self.density_kind = checks.choice("density", density, ["vae", "histogram"])
        self.n_bins = self.changeable("n_bins", n_bins, checks.count, 2, until=BUILT)
        self.density_coef = self.changeable("density_coef", density_coef, checks.number, 0)
        self.history = self.changeable("history", history, checks.count, 0, until=BUILT)
        self.history_interval = self.changeable("history_interval", history_interval, checks.count)
        self.success_return = self.changeable(
            "success_return", success_return, checks.optional_number, until=BUILT
        )
        self.adaptation_episodes = self.changeable(
            "adaptation_episodes", adaptation_episodes, checks.count, 0
        )

    def check_settings(self) -> None:
        super().check_settings()
        if self.adaptation_episodes and self.success_return is None:
            raise ValueError("adaptation_episodes would do nothing without a success_return. Set that too.")

    def apply_setting(self, name: str, value: Any) -> None:
        super().apply_setting(name, value)
        if name == "adaptation_episodes" and self.spec is not None:
            self.mixture.adaptation_episodes = self.adaptation_episodes

    def data_needs(self) -> DataNeeds:
        return dataclasses.replace(super().data_needs(), env="rl_lightning/Cross-v0", total_steps=40_000)

    def build_beside_critics(self, spec: Spec, sizes: Sequence[int]) -> None:
        super().build_beside_critics(spec, sizes)
        self.state_vector = StateVector(spec.observations, self.state_dims)
        shared = self.state_vector, self.n_skills, self.n_bins
        self.density = DensityVAE(*shared, sizes) if self.density_kind == "vae" else Histogram(*shared)
        earlier = [target_copy(self.policy) for _ in range(self.history)]
        for actor in earlier:
            actor.encoder.freeze()  # With the statistics that it acted on.
        self.mixture = SkillMixture([self.policy, *earlier], self.success_return, self.adaptation_episodes)

    def learn(self, batch: TensorDict) -> None:
        super().learn(batch)
        copies, since = divmod(self.updates + 1, self.history_interval)
        if self.history and not since:
            self.mixture.actors[1 + (copies - 1) % self.history].load_state_dict(self.policy.state_dict())
            self.mixture.filled.fill_(1 + min(copies, self.history))

    def rewards(self, batch: TensorDict) -> Tensor:
        log_density = self.density(self.state_vector(batch["next_observation"]), self.latent(batch))
        return super().rewards(batch) - self.density_coef * log_density

    def critic_losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        terms = super().critic_losses(batch, features)
        return terms | {
            "density": self.density.fit(self.state_vector(batch["next_observation"]), self.latent(batch))
        }
