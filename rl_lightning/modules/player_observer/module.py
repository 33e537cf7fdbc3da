"""Two PPO learners: one pays to read features, and the other acts on what has been read."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core import checks
from rl_lightning.core.contracts import DataNeeds
from rl_lightning.core.policy import acting_mode, unprefixed
from rl_lightning.core.specs import Spec
from rl_lightning.modules.player_observer.policy import PlayerAndObserver, view_of, view_space
from rl_lightning.modules.ppo.module import PPOModule
from rl_lightning.nn.functional.masked import masked_mean
from rl_lightning.nn.layers import mlp
from rl_lightning.nn.normalizers import RewardNormalizer
from rl_lightning.nn.policies.actor import Actor
from rl_lightning.nn.policies.encoding import Informant
from rl_lightning.nn.policies.unrolling import outputs_of, rollout_values


class PlayerObserverModule(PPOModule):
    """For a vector of features that are costly to read. Each learner has its own networks and optimiser.

    The player earns the env's reward, and the observer that less what it spends. It takes PPO's arguments
    too, which apply to both. Encoders get views: the masked features, and then the mask. Addons are the
    player's.

    Args:
        read_cost: of reading one feature for one step. A number, or one for each feature.
        observer_learns: otherwise it reads each feature half of the time, which is the baseline to beat.
    """

    policy: Any
    read_costs: Tensor

    def __init__(
        self, *, read_cost: float | list[float] = 0.05, observer_learns: bool = True, **settings: Any
    ) -> None:
        super().__init__(**settings)
        self.read_cost = self.changeable("read_cost", read_cost, _check_costs)
        self.register_buffer("read_costs", torch.tensor(self.read_cost).reshape(-1), persistent=False)
        self.observer_learns = self.changeable("observer_learns", observer_learns, checks.flag)
        self.observer_normalizer = self.reward_normalizer and RewardNormalizer()

    def apply_setting(self, name: str, value: Any) -> None:
        super().apply_setting(name, value)
        if name == "read_cost":
            costs = torch.as_tensor(self.read_cost).reshape(-1).to(self.read_costs)
            if self.spec is not None:
                self._require_fit(costs)
            self.read_costs = costs
        elif self.observer_learns and len(self.active_updates) == 1:
            self.add_update(self.observer_losses, self.trainer.optimizers[1])

    def _require_fit(self, costs: Tensor) -> None:
        if len(costs) not in (1, self._features):
            raise ValueError(f"read_cost has {len(costs)} entries for {self._features} features.")

    @property
    def actor(self) -> Actor:
        return self.policy.player

    def data_needs(self) -> DataNeeds:
        return dataclasses.replace(super().data_needs(), env="rl_lightning/Features-v0", total_steps=50_000)

    def build_networks(self, spec: Spec) -> None:
        space = spec.observation_space
        if not isinstance(space, spaces.Box) or len(space.shape) != 1:
            raise ValueError(
                f"{type(self).__name__} needs a vector of features, but the env has {space}. Wrap it in "
                "gymnasium.wrappers.FlattenObservation."
            )
        (self._features,) = space.shape
        self._require_fit(self.read_costs)
        super().build_networks(Spec(view_space(self._features), spec.action_space))

    def build_actor_and_critic(self, spec: Spec, sizes: Sequence[int], informants: list[Informant]) -> None:
        super().build_actor_and_critic(spec, sizes, informants)
        own = Spec(spec.observation_space, spaces.MultiBinary(self._features))
        observer = Actor(own, self.make_encoder(own), sizes, self.memory_size)
        self.policy = PlayerAndObserver(self.policy, observer, self._features)
        self.observer_critic = mlp(observer.feature_size, sizes, 1, output_gain=1.0)

    def configure_optimizers(self) -> Any:
        observers = [*self.policy.observer.parameters(), *self.observer_critic.parameters()]
        players = [*self.actor.parameters(), *self.critic.parameters(), *self.addons.parameters()]
        return [self.optimization.make(players), self.optimization.make(observers)]

    def make_updates(self) -> None:
        players, observers = self.optimizers_for("the player", "the observer")
        self.add_update(self.minibatch_losses, players)
        if self.observer_learns:
            self.add_update(self.observer_losses, observers)

    def learn(self, batch: TensorDict) -> None:
        reads, valid = batch["reads"], batch["valid"]
        # Only a bootstrap needs the next view, for which the same features stand in.
        view, next_view = (view_of(batch[name], reads) for name in ("observation", "next_observation"))
        super().learn(batch.copy().update({"observation": view, "next_observation": next_view}))
        spent = (reads * self.read_costs).sum(-1) * valid
        self.step_metrics["train/reads"] = float(masked_mean(reads.sum(-1).float(), valid))
        self.step_metrics["train/observer_reward"] = float(masked_mean(batch["reward"] - spent, valid))
        if self.observer_learns:
            with acting_mode(self):
                own = self.observer_rollout(batch, view, spent)
            self.optimize(self.active_updates[1], own)
            self.policy.observer.encoder.update_statistics(batch["last_view"], valid, self.ranks.sum)

    def observer_rollout(self, batch: TensorDict, view: Tensor, spent: Tensor) -> TensorDict:
        """The same steps as the observer lived them, with its targets."""
        own = batch.select("first", "valid", "terminated", "truncated", "reward", "previous_reward").update(
            {
                "observation": batch["last_view"],
                "next_observation": view,
                "action": batch["reads"],
                "previous_action": batch["last_view"][..., self._features :].long(),
                "action_mask": torch.ones_like(view, dtype=torch.bool),
                "log_prob": batch["observer_log_prob"],
                "state": unprefixed("observer", dict(batch["state"])),
            }
        )
        value, next_value = rollout_values(self.policy.observer, self.observer_critic, own)
        reward = own["reward"] - spent
        if self.observer_normalizer is not None:
            reward = self.observer_normalizer(reward, own["first"], own["valid"], self.gamma, self.ranks.sum)
        advantage = self.advantages(own, reward, value, next_value)
        return own.update({"advantage": advantage, "value_target": advantage + value})

    def observer_losses(self, batch: TensorDict) -> dict[str, Tensor]:
        terms = self.losses(batch, outputs_of(self.policy.observer, self.observer_critic, batch))
        return {"{}{}observer_{}".format(*name.rpartition("/")): term for name, term in terms.items()}


def _check_costs(name: str, value: Any) -> float | list[float]:
    if isinstance(value, list | tuple):
        return [checks.number(name, cost, 0) for cost in value]
    return checks.number(name, value, 0)
