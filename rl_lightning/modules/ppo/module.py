"""Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347)."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.compiler.periods import undisturbed
from rl_lightning.core import checks, recipes
from rl_lightning.core.checks import Count
from rl_lightning.core.contracts import DataNeeds
from rl_lightning.core.policy import acting_mode
from rl_lightning.core.schedules import Schedule, ScheduleLike
from rl_lightning.core.settings import BUILT
from rl_lightning.core.specs import Spec
from rl_lightning.nn.functional.losses import approximate_kl, clipped_surrogate
from rl_lightning.nn.functional.masked import explained_variance, masked_mean, masked_standardize
from rl_lightning.nn.functional.returns import generalized_advantages
from rl_lightning.nn.layers import mlp
from rl_lightning.nn.policies.actor import Actor
from rl_lightning.nn.policies.encoding import Informant
from rl_lightning.nn.policies.unrolling import Outputs, outputs_of, rollout_values
from rl_lightning.training.addon import Addon
from rl_lightning.training.compiling import threads_for_updates
from rl_lightning.training.module import RLModule
from rl_lightning.training.saved_encoder import EncoderLike
from rl_lightning.training.updates.minibatches import shuffled_columns
from rl_lightning.training.updates.update import Update


class PPOModule(RLModule):
    """PPO for any fixed-shape spaces, with or without memory.

    Args:
        learning_rate: a number, "linear:START:END", or a function of the share of the run that remains.
        gamma: the discount.
        gae_lambda: trades bias (0) against variance (1) in the advantages.
        clip_range: how far the probability ratio may move from 1. A number or a schedule.
        n_epochs: passes over each rollout.
        batch_size: steps in a minibatch, per rank; None for the whole rollout. With memory it is rounded
            down to whole rollouts of single envs, and is at least one.
        ent_coef: the weight of the entropy bonus.
        vf_coef: the weight of the value loss.
        max_grad_norm: the limit on the gradient's norm, or None.
        target_kl: a rollout's updates stop once the policy has moved 1.5 times this far.
        normalize_advantage: standardise the advantages of each minibatch.
        hidden_sizes: the layers of the actor's and the critic's MLP. None is (64, 64), or none on an image.
        encoder: makes the network that actor and critic share, from the observation space.
        recurrent: add an LSTM that also reads the previous action: True for 64 units, or a size.
        reads_reward: the LSTM reads the last reward too, which `predict` then needs. None is no, unless the
            checkpoint that is loaded or resumed does.
        normalize_observations: standardise Box observations, other than bytes, by running statistics.
        normalize_rewards: divide rewards by the running spread of the discounted return.
        addons: parts that change the batch or add losses.
        optimizer: any torch optimiser, by class or by name.
        optimizer_kwargs: its arguments, other than the learning rate.
        compiled: run the update and the policy as native code. "auto" does so if the run repays it.
    """

    policy: Actor
    clip: Tensor
    default_eps = 1e-5  # As in Stable-Baselines3.

    def __init__(
        self,
        *,
        learning_rate: ScheduleLike = 3e-4,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: ScheduleLike = 0.2,
        n_epochs: Count = 10,
        batch_size: Count | None = 64,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float | None = 0.5,
        target_kl: float | None = None,
        normalize_advantage: bool = True,
        hidden_sizes: Sequence[int] | None = None,
        encoder: EncoderLike | None = None,
        recurrent: bool | int = False,
        reads_reward: bool | None = None,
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
            normalize_observations=normalize_observations,
            normalize_rewards=normalize_rewards,
            optimizer=optimizer,
            optimizer_kwargs=optimizer_kwargs,
            encoder=encoder,
            addons=addons,
            compiled=compiled,
        )
        self.gae_lambda = self.changeable("gae_lambda", gae_lambda, checks.number, 0, 1)
        self.clip_range = self.changeable("clip_range", clip_range, Schedule)
        self.n_epochs = self.changeable("n_epochs", n_epochs, checks.count)
        self.batch_size = self.changeable("batch_size", batch_size, checks.optional_count)
        self.ent_coef = self.changeable("ent_coef", ent_coef, checks.number)
        self.vf_coef = self.changeable("vf_coef", vf_coef, checks.number, 0)
        self.target_kl = self.changeable("target_kl", target_kl, checks.optional_positive)
        self.normalize_advantage = self.changeable("normalize_advantage", normalize_advantage, checks.flag)
        self.memory_size = checks.memory_size(recurrent)
        self.has_memory = bool(self.memory_size) or any(addon.has_memory for addon in self.addons)
        self.reads_reward = self.changeable("reads_reward", reads_reward, _optional_flag, until=BUILT)
        self.register_buffer("clip", torch.zeros(()), persistent=False)  # So that annealing never recompiles.

    def check_settings(self) -> None:
        super().check_settings()
        if self.reads_reward and not self.has_memory:
            raise ValueError("reads_reward=True needs an LSTM to read it. Pass recurrent=True as well.")

    @property
    def actor(self) -> Actor:
        return self.policy

    def data_needs(self) -> DataNeeds:
        num_envs, rollout_steps = (64, 32) if self.has_memory else (8, 256)
        return DataNeeds("CartPole-v1", num_envs, rollout_steps, total_steps=100_000)

    def build_networks(self, spec: Spec) -> None:
        sizes = self.layer_sizes(spec, usual=(64, 64), on_images=())
        informants = [each for addon in self.addons if (each := addon.informant(self, spec))]
        self.build_actor_and_critic(spec, sizes, informants)
        self.policy.show_reward(bool(self.reads_reward))
        for addon in self.addons:
            addon.build(spec, self.actor.feature_size)

    def build_actor_and_critic(self, spec: Spec, sizes: Sequence[int], informants: list[Informant]) -> None:
        self.policy = Actor(spec, self.make_encoder(spec), sizes, self.memory_size, informants)
        self.critic = mlp(self.policy.feature_size, sizes, 1, output_gain=1.0)

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | ({"reads_reward": self.policy.reads_reward} if self.spec else {})

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        if state["spec"] is not None and self.has_memory:
            stored = state.get("reads_reward", True)  # In version 1 every LSTM does.
            if self.reads_reward not in (None, stored):
                raise ValueError(
                    f"The checkpoint was trained with reads_reward={stored}. Pass that, or none."
                )
            self.policy.show_reward(stored)

    def schedules(self) -> list[Schedule]:
        return [*super().schedules(), self.clip_range]

    def make_updates(self) -> None:
        self.add_update(self.minibatch_losses, self.only_optimizer())

    def updates_per_collection(self, rollout_steps: int, num_envs: int) -> float:
        width, size = self._minibatch_shape(rollout_steps, num_envs)
        return self.n_epochs * math.ceil(width / size)

    def learn(self, batch: TensorDict) -> None:
        self.clip.fill_(self.clip_range(self.remaining))
        with acting_mode(self):
            with_targets = self.with_targets(batch.copy())
        if all(addon.is_ready() for addon in self.addons):
            self.updates += self.optimize(self.active_updates[0], with_targets)
        # Only now, so that learning has seen the observations exactly as the acting policy saw them.
        for reader in (self.actor, *self.actor.informants):
            reader.encoder.update_statistics(batch["observation"], batch["valid"], self.ranks.sum)

    def values(self, batch: TensorDict) -> tuple[Tensor, Tensor]:
        """Of each step of a rollout, and of what follows it."""
        return rollout_values(self.actor, self.critic, batch)

    def with_targets(self, batch: TensorDict) -> TensorDict:
        """A rollout with its `advantage` and `value_target`."""
        value, next_value = self.values(batch)
        for addon in self.addons:
            batch = addon.transform_collection(batch)
        reward, valid = batch["reward"], batch["valid"]
        if self.reward_normalizer is not None:
            reward = self.reward_normalizer(reward, batch["first"], valid, self.gamma, self.ranks.sum)
        advantage = self.advantages(batch, reward, value, next_value)
        batch["value_target"] = advantage + value
        batch["advantage"] = advantage + batch.pop("extra_advantage", 0)
        if math.isfinite(fit := explained_variance(value, batch["value_target"], valid)):
            self.step_metrics["train/explained_variance"] = fit
        return batch

    def advantages(self, batch: TensorDict, reward: Tensor, value: Tensor, next_value: Tensor) -> Tensor:
        ends, discount = (batch["terminated"], batch["truncated"]), batch.get("discount", self.gamma)
        return generalized_advantages(reward, value, next_value, *ends, discount, self.gae_lambda)

    def optimize(self, update: Update, batch: TensorDict) -> int:
        """All epochs on a rollout. Returns how many steps were taken."""
        width, size = self._minibatch_shape(*batch.shape)
        minibatches = (columns for _ in range(self.n_epochs) for columns in shuffled_columns(width, size))
        with threads_for_updates(self.active_updates), undisturbed():
            update.load(batch if self.has_memory else batch.reshape(1, width))
            steps = (update.step(columns, unless=self._has_moved_too_far) for columns in minibatches)
            return sum(itertools.takewhile(bool, steps))

    def _minibatch_shape(self, rollout_steps: int, num_envs: int) -> tuple[int, int]:
        """The columns in all and in a minibatch. A column is one step, or with memory one env's rollout."""
        length = rollout_steps if self.has_memory else 1
        width = rollout_steps * num_envs // length
        return width, width if self.batch_size is None else max(1, self.batch_size // length)

    def _has_moved_too_far(self, terms: Mapping[str, float]) -> bool:
        if self.target_kl is None:
            return False
        return any(terms[name] > 1.5 * self.target_kl for name in terms if name.endswith("approx_kl"))

    def minibatch_losses(self, batch: TensorDict) -> dict[str, Tensor]:
        for addon in self.addons:
            batch = addon.transform_minibatch(batch)
        outputs = self.outputs(batch)
        return self.with_addon_losses(self.losses(batch, outputs), batch, outputs.features)

    def outputs(self, batch: TensorDict) -> Outputs:
        return outputs_of(self.actor, self.critic, batch)

    def losses(self, batch: TensorDict, outputs: Outputs) -> dict[str, Tensor]:
        """Named scalars for one minibatch. Those with a gradient are summed and minimised; all are logged."""
        valid, advantage = batch["valid"], batch["advantage"]
        if self.normalize_advantage:
            advantage = masked_standardize(advantage, valid)
        entropy = masked_mean(outputs.distribution.entropy(), valid)
        return {
            **self.policy_losses(batch, outputs.log_prob, advantage),
            "value": self.vf_coef * masked_mean((outputs.value - batch["value_target"]).square(), valid),
            "entropy": -self.ent_coef * entropy,
            "train/entropy": entropy.detach(),
        }

    def policy_losses(self, batch: TensorDict, log_prob: Tensor, advantage: Tensor) -> dict[str, Tensor]:
        valid = batch["valid"]
        log_ratio = torch.where(valid, log_prob - batch["log_prob"], 0.0)
        ratio = log_ratio.exp()
        return {
            "policy": masked_mean(clipped_surrogate(ratio, advantage, self.clip), valid),
            "approx_kl": masked_mean(approximate_kl(log_ratio.detach()), valid),
            "clip_fraction": masked_mean(((ratio.detach() - 1).abs() > self.clip).float(), valid),
        }


def _optional_flag(name: str, value: Any) -> bool | None:
    return None if value is None else checks.flag(name, value)
