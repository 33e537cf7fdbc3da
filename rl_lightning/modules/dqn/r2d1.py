"""R2D2 on one learner (Kapturowski et al. 2019, "Recurrent experience replay in distributed RL")."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core import checks
from rl_lightning.core.arrays import Arrays
from rl_lightning.core.checks import Count
from rl_lightning.core.contracts import DataNeeds, ReplayNeeds, SequenceShape
from rl_lightning.core.policy import State, acting_mode
from rl_lightning.core.schedules import ScheduleLike
from rl_lightning.core.settings import BUILT, SET_UP
from rl_lightning.core.specs import Spec
from rl_lightning.modules.dqn.module import DQNModule
from rl_lightning.nn.functional.masked import masked_mean
from rl_lightning.nn.functional.returns import n_step_returns
from rl_lightning.nn.functional.values import best_action, rescale, unrescale, value_of
from rl_lightning.nn.policies.greedy import EpsilonGreedy


class R2D1Module(DQNModule):
    """DQN with an LSTM, trained on replayed sequences.

    It takes every argument of `DQNModule` too. Its `batch_size` counts sequences.

    Args:
        recurrent: the LSTM's size. True is 64, and False leaves it out.
        reads_past: the LSTM also gets the previous action and reward.
        sequence_length: the trained steps of a sequence. One starts every half of this.
        burn_in: the steps before those, which only bring the LSTM's state up to date.
        stored_state: a burn-in starts from the state that the policy had when it acted, and not from zeros.
        value_rescaling: learn values on a square-root scale, so that rewards need no clipping.
        priority_eta: a sequence's priority is this much of its largest TD error, and the rest of their mean.
    """

    def __init__(
        self,
        *,
        recurrent: bool | int = True,
        reads_past: bool = True,
        sequence_length: Count = 16,
        burn_in: Count = 8,
        stored_state: bool = True,
        value_rescaling: bool = True,
        priority_eta: float = 0.9,
        learning_rate: ScheduleLike = 1e-3,
        double: bool = True,
        dueling: bool = True,
        hidden_sizes: Sequence[int] | None = (64,),
        **settings: Any,
    ) -> None:
        super().__init__(
            learning_rate=learning_rate,
            double=double,
            dueling=dueling,
            hidden_sizes=hidden_sizes,
            **settings,
        )
        self.restrict("n_step", until=SET_UP)  # It is part of a sequence's shape.
        self.memory_size = checks.memory_size(recurrent)
        self.reads_past = self.changeable("reads_past", reads_past, checks.flag, until=BUILT)
        self.sequence_length = self.changeable("sequence_length", sequence_length, checks.count, until=SET_UP)
        self.burn_in = self.changeable("burn_in", burn_in, checks.count, 0, until=SET_UP)
        self.stored_state = self.changeable("stored_state", stored_state, checks.flag)
        self.value_rescaling = self.changeable("value_rescaling", value_rescaling, checks.flag)
        self.priority_eta = self.changeable("priority_eta", priority_eta, checks.number, 0, 1)

    def data_needs(self) -> DataNeeds:
        replay = ReplayNeeds(
            self.batch_size,
            self.gamma,
            self.n_step,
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

    def first_priorities(self, sequences: Arrays) -> np.ndarray:
        """From the values that the policy saw as it acted, which cost nothing more to have."""
        value, best_value, reward, terminated, valid = (
            torch.from_numpy(sequences[name,][self.burn_in :]).to(self.device)
            for name in ("value", "best_value", "reward", "terminated", "valid")
        )
        if self.reward_normalizer is not None:
            reward = self.reward_normalizer.scale(reward)
        error = self._errors(value, best_value, reward, terminated, valid)
        return self._priorities(error, valid[: len(error)]).cpu().numpy()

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
