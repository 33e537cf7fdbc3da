"""Deep Q-learning (Mnih et al. 2015, doi:10.1038/nature14236)."""

from collections.abc import Sequence
from typing import Any

from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core import checks, recipes
from rl_lightning.core.checks import Count
from rl_lightning.core.contracts import DataNeeds, ReplayNeeds
from rl_lightning.core.policy import acting_mode
from rl_lightning.core.schedules import ScheduleLike
from rl_lightning.core.settings import BUILT
from rl_lightning.core.specs import Spec
from rl_lightning.nn.critics import QHead
from rl_lightning.nn.functional.losses import huber
from rl_lightning.nn.functional.values import best_action, value_of
from rl_lightning.nn.layers import target_copy
from rl_lightning.nn.policies.greedy import EpsilonGreedy
from rl_lightning.training.addon import Addon
from rl_lightning.training.module import RLModule
from rl_lightning.training.requirements import require_discrete
from rl_lightning.training.saved_encoder import EncoderLike


class DQNModule(RLModule):
    """DQN for a Discrete action space, with action masks if the env gives them.

    Args:
        learning_rate: a number, "linear:START:END", or a function of the share of the run that remains.
        gamma: the discount.
        batch_size: transitions in a minibatch, per rank.
        n_step: the rewards summed before a target bootstraps.
        double: the trained network picks the next action, and the target values it (van Hasselt et al. 2016).
        dueling: separate streams for the state's value and the actions' advantages.
        tau: how far a target update moves the target network. 1 copies.
        target_update_interval: env steps between target updates.
        exploration_fraction: the share of the run over which epsilon falls.
        exploration_initial_eps: where it starts.
        exploration_final_eps: where it stays.
        exploration_spread: gives the envs rates from epsilon down to epsilon to the power of 1 plus this.
        max_grad_norm: the limit on the gradient's norm, or None.
        hidden_sizes: the layers of the MLP. None is (64, 64), or none on an image.
        encoder: makes the network that reads observations, from the observation space.
        normalize_observations: standardise Box observations, other than bytes, by running statistics.
        normalize_rewards: divide rewards by the running spread of the discounted return.
        addons: parts that change the batch or add losses.
        optimizer: any torch optimiser, by class or by name.
        optimizer_kwargs: its arguments, other than the learning rate.
        compiled: run the update and the policy as native code. "auto" does so if the run repays it.
    """

    policy: EpsilonGreedy

    def __init__(
        self,
        *,
        learning_rate: ScheduleLike = 5e-4,
        gamma: float = 0.99,
        batch_size: Count = 32,
        n_step: Count = 5,
        double: bool = False,
        dueling: bool = False,
        tau: float = 1.0,
        target_update_interval: Count = 1000,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        exploration_spread: float = 0.0,
        max_grad_norm: float | None = 10.0,
        hidden_sizes: Sequence[int] | None = None,
        encoder: EncoderLike | None = None,
        normalize_observations: bool = False,
        normalize_rewards: bool = False,
        addons: Sequence[Addon] = (),
        optimizer: recipes.FactoryLike = "Adam",
        optimizer_kwargs: dict[str, Any] | None = None,
        compiled: bool | str = "auto",
    ) -> None:
        super().__init__(
            learning_rate=learning_rate,
            gamma=gamma,
            max_grad_norm=max_grad_norm,
            hidden_sizes=hidden_sizes,
            encoder=encoder,
            normalize_observations=normalize_observations,
            normalize_rewards=normalize_rewards,
            addons=addons,
            optimizer=optimizer,
            optimizer_kwargs=optimizer_kwargs,
            compiled=compiled,
        )
        self.batch_size = self.changeable("batch_size", batch_size, checks.count)
        self.n_step = self.changeable("n_step", n_step, checks.count)
        # `double` is a method of every nn.Module.
        self.double_q = self.changeable("double", double, checks.flag, attribute="double_q")
        self.dueling = self.changeable("dueling", dueling, checks.flag, until=BUILT)
        self.tau = self.changeable("tau", tau, checks.number, 0, 1)
        self.target_update_interval = self.changeable(
            "target_update_interval", target_update_interval, checks.count
        )
        self.exploration_fraction = self.changeable(
            "exploration_fraction", exploration_fraction, checks.number, 0, 1
        )
        self.exploration_initial_eps = self.changeable(
            "exploration_initial_eps", exploration_initial_eps, checks.number, 0, 1
        )
        self.exploration_final_eps = self.changeable(
            "exploration_final_eps", exploration_final_eps, checks.number, 0, 1
        )
        self.exploration_spread = self.changeable("exploration_spread", exploration_spread, checks.number, 0)

    def apply_setting(self, name: str, value: Any) -> None:
        super().apply_setting(name, value)
        if name == "target_update_interval":
            self._target_updates = self.env_steps // self.target_update_interval
        elif name == "exploration_spread" and self.spec is not None:
            self.policy._spread = self.exploration_spread

    def data_needs(self) -> DataNeeds:
        replay = ReplayNeeds(self.batch_size, self.gamma, self.n_step, ratio=self.batch_size / 4)
        return DataNeeds("CartPole-v1", num_envs=1, rollout_steps=4, total_steps=200_000, replay=replay)

    def build_networks(self, spec: Spec) -> None:
        require_discrete(self, spec)
        self.policy = self.make_policy(spec)
        size, hidden_sizes = self.policy.feature_size, self.layer_sizes(spec, usual=(64, 64), on_images=())
        self.policy.head = QHead(size, hidden_sizes, spec.masks.size, self.dueling, self.make_support())
        self.target = target_copy(self.policy)
        for addon in self.addons:
            addon.build(spec, size)

    def make_policy(self, spec: Spec) -> EpsilonGreedy:
        return EpsilonGreedy(spec, self.make_encoder(spec), self.exploration_spread)

    def make_support(self) -> Tensor | None:
        return None

    def make_updates(self) -> None:
        self.replay_loop.add_update(self.losses, self.encode, self.only_optimizer())
        self.replay_loop.add_targets({self.target: self.policy}, self.tau)
        self._target_updates = self.env_steps // self.target_update_interval

    def anneal(self) -> None:
        super().anneal()
        falling = self.exploration_fraction * (self.source.plan.horizon or self.data_needs().total_steps)
        done = min(self.env_steps / falling, 1.0) if falling else 1.0
        epsilon = (1 - done) * self.exploration_initial_eps + done * self.exploration_final_eps
        if epsilon != self.step_metrics.get("train/epsilon"):  # This runs every few env steps.
            self.policy.epsilon.fill_(epsilon)
            self.step_metrics["train/epsilon"] = epsilon

    def learn(self, batch: TensorDict) -> None:
        due = self.env_steps // self.target_update_interval
        if due != self._target_updates:
            self.replay_loop.update_targets(due - self._target_updates)
            self._target_updates = due
        self.active_updates[0].step()

    def encode(self, batch: TensorDict) -> Tensor:
        return self.policy.encoder(batch["observation"])

    def next_outputs(self, batch: TensorDict) -> Tensor:
        """The target network's outputs for the best action after each transition."""
        with acting_mode(self):
            outputs = picker = self.target.head(self.target.encoder(batch["next_observation"]))
            if self.double_q:
                picker = self.policy.head(self.policy.encoder(batch["next_observation"]))
            best = best_action(self.policy.head.expectations(picker), batch["next_action_mask"])
            return value_of(outputs, best)

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        """Named scalars for one minibatch, as in `PPOModule.losses`, and a `priority` for each column."""
        value = value_of(self.policy.head.values(features), batch["action"])
        error = value - (batch["reward"] + batch["discount"] * self.next_outputs(batch).squeeze(-1))
        return {
            "value": (batch["weight"] * huber(error)).mean(),
            "train/value": value.detach().mean(),
            "priority": error.detach().abs(),
        }
