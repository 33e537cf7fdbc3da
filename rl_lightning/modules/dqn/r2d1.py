"""R2D2 on one learner (Kapturowski et al. 2019, "Recurrent experience replay in distributed RL")."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core import checks
from rl_lightning.core.contracts import DataNeeds, SequenceShape
from rl_lightning.core.declarations import setting
from rl_lightning.core.tensor_fields import ArraysOrTensors, holds_tensors
from rl_lightning.modules.dqn.module import DQNModule
from rl_lightning.nn import (
    EpsilonGreedy,
    Spec,
    State,
    Step,
    acting_mode,
    best_action,
    masked_mean,
    n_step_returns,
    rescale,
    unrescale,
    value_of,
)


class R2D1Module(DQNModule):
    """DQN with an LSTM, trained on replayed sequences."""

    recurrent: bool | int = setting(
        True,
        "the LSTM's size. True is 64, and False leaves it out.",
        until="constructed",
        check=checks.memory_size,
        attribute="memory_size",
    )
    reads_past: bool = setting(True, "the LSTM also gets the previous action and reward.", until="built")
    sequence_length: int = setting(
        16, "the trained steps of a sequence. One starts every half of this.", until="set_up"
    )
    burn_in: int = setting(
        8, "the steps before those, which only bring the LSTM's state up to date.", low=0, until="set_up"
    )
    stored_state: bool = setting(
        True, "a burn-in starts from the state that the policy had when it acted, and not from zeros."
    )
    value_rescaling: bool = setting(
        True, "learn values on a square-root scale, so that rewards need no clipping."
    )
    priority_eta: float = setting(
        0.9,
        "a sequence's priority is this much of its largest TD error, and the rest of their mean.",
        low=0,
        high=1,
    )
    batch_size = setting(32, "sequences in a minibatch, per rank.")
    n_step = setting(5, until="set_up")  # It is part of a sequence's shape.
    double = setting(True)
    dueling = True
    learning_rate = 1e-3
    hidden_sizes = (64,)

    memory_size: int

    def data_needs(self) -> DataNeeds:
        replay = self.replay_needs(
            ratio=16,
            warmup_steps=1000,
            prioritized=True,
            priority_alpha=0.9,
            priority_beta=0.6,
            sequences=SequenceShape(self.burn_in, self.sequence_length, max(self.sequence_length // 2, 1)),
            first_priorities=self.first_priorities,
        )
        return DataNeeds("rl_lightning/Recall-v0", 8, rollout_steps=4, total_steps=50_000, replay=replay)

    def make_policy(self, spec: Spec) -> EpsilonGreedy:
        encoder, spread = self.make_encoder(spec), self.exploration_spread
        return EpsilonGreedy(spec, encoder, spread, self.memory_size, self.reads_past, records_values=True)

    def encode(self, batch: TensorDict) -> Tensor:
        return self.unroll(self.policy, batch)

    def unroll(self, network: EpsilonGreedy, batch: TensorDict) -> Tensor:
        """The features of the whole `[T, B]` batch. Those of the burn-in have no gradient."""
        state = {name: rows[0] * self.stored_state for name, rows in batch.get("state", {}).items()}

        def features_of(steps: TensorDict, state: State) -> tuple[Tensor, State]:
            past = steps["previous_action"], steps["previous_reward"]
            return network.features(steps["observation"], *past, steps["first"], state)

        early = []
        if self.burn_in:
            with torch.no_grad():
                features, states = features_of(batch[: self.burn_in], state)
            early, state = [features], {name: rows[-1] for name, rows in states.items()}
        features, _ = features_of(batch[self.burn_in :], state)
        return torch.cat([*early, features])

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        rest = batch[self.burn_in :]
        values = self.policy.head.values(features[self.burn_in :])
        with acting_mode(self):
            slow = self.target.head.values(self.unroll(self.target, batch)[self.burn_in :])
            best = best_action(values if self.double_q else slow, rest["action_mask"])
        value = value_of(values, rest["action"])
        error = self._errors(value, value_of(slow, best), rest["reward"], rest["terminated"], rest["valid"])
        valid = rest["valid"][: len(error)]
        return {
            "value": masked_mean(0.5 * rest["weight"][:1] * error.square(), valid),
            "train/value": masked_mean(value.detach(), rest["valid"]),
            "priority": self._priorities(error.detach(), valid),
        }

    def action_values(self, step: Step, state: State) -> Tensor:
        values = super().action_values(step, state)
        return unrescale(values) if self.value_rescaling else values

    def first_priorities(self, sequences: ArraysOrTensors) -> Any:
        """From the values that the policy saw as it acted, which cost nothing more to have."""
        value, best_value, reward, terminated, valid = (
            torch.as_tensor(sequences[name,][self.burn_in :], device=self.device)
            for name in ("value", "best_value", "reward", "terminated", "valid")
        )
        if self.reward_normalizer is not None:
            reward = self.reward_normalizer.scale(reward)
        error = self._errors(value, best_value, reward, terminated, valid)
        priorities = self._priorities(error, valid[: len(error)])
        return priorities if holds_tensors(sequences) else priorities.cpu().numpy()

    def _errors(
        self, value: Tensor, best_value: Tensor, reward: Tensor, terminated: Tensor, valid: Tensor
    ) -> Tensor:
        """The n-step TD error of each trained step, from fields that go `n_step` further."""
        future = unrescale(best_value) if self.value_rescaling else best_value
        returns = n_step_returns(reward, future, terminated, valid, self.gamma, self.n_step)
        return value[: len(returns)] - (rescale(returns) if self.value_rescaling else returns)

    def _priorities(self, error: Tensor, valid: Tensor) -> Tensor:
        size = torch.where(valid, error.abs(), 0.0)
        mean = size.sum(0) / valid.sum(0).clamp(min=1)
        return self.priority_eta * size.amax(0) + (1 - self.priority_eta) * mean
