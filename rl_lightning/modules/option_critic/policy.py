"""A policy that keeps to one of several options until that ends."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.nn import (
    ActionDistribution,
    Activation,
    Actor,
    Informant,
    ObservationEncoder,
    Spec,
    State,
    Step,
    Tree,
    orthogonal_mlp,
    value_of,
)


class OptionActor(Actor):
    """It records the `option` that acted, the `previous_option`, and whether that `has_ended`.

    Args:
        epsilon: the next option is the best by `option_values`, or with this chance any. With None, the
            `manager` learns the choice as well as the endings.
    """

    option_values: nn.Module
    """Q(s, o) from the features. With an `epsilon`, give it one."""

    def __init__(
        self,
        spec: Spec,
        encoder: ObservationEncoder,
        hidden_sizes: Sequence[int],
        memory_size: int,
        informants: Sequence[Informant],
        count: int,
        activation: Activation | None = None,
        epsilon: float | None = None,
    ) -> None:
        super().__init__(spec, encoder, hidden_sizes, memory_size, informants, count, activation)
        self.count, self.epsilon = count, epsilon
        outputs = 2 * count if epsilon is None else count
        self.manager = orthogonal_mlp(self.feature_size, hidden_sizes, outputs, 0.01, activation)

    def manage(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """For each option, the log-probability of choosing it, and the logit of ending it."""
        outputs = self.manager(features).float()
        if self.epsilon is None:
            choice, ending = outputs.chunk(2, dim=-1)
            return choice.log_softmax(-1), ending
        best = self.option_values(features).argmax(-1, keepdim=True)
        is_best = (best == torch.arange(self.count, device=best.device)).float()
        return (self.epsilon / self.count + (1 - self.epsilon) * is_best).log(), outputs

    def option_distribution(self, features: Tensor, option: Tensor, mask: Tensor) -> ActionDistribution:
        each = self.mlp(features).unflatten(-1, (self.count, self.head.size))
        index = option[..., None, None].expand(*option.shape, 1, self.head.size)
        return self.head(each.gather(-2, index).squeeze(-2), mask)

    def action_distribution(self, step: Step, state: State) -> ActionDistribution:
        raise NotImplementedError("An option-critic's actions depend on an option that is drawn as it acts.")

    def initial_state(self, count: int) -> State:
        return super().initial_state(count) | {"option": self.is_warming_up.new_zeros(count).float()}

    def draw_noise(self, generator: np.random.Generator, steps: int) -> np.ndarray:
        own = generator.logistic(size=(steps, 1)), generator.gumbel(size=(steps, self.count))
        return np.concatenate([*own, super().draw_noise(generator, steps)], axis=1)

    def act(self, step: Step, state: State, explore: bool) -> tuple[Tree, State, dict[str, Tensor]]:
        features, memory = self.step_features(step, state)
        previous, (choice, endings) = state["option"].long(), self.manage(features)
        ending = value_of(endings, previous)
        if explore:
            ending, choice = ending + step.noise[:, 0], choice + step.noise[:, 1 : 1 + self.count]
        has_ended = (ending > 0) & ~step.first
        option = torch.where(has_ended | step.first, choice.argmax(-1), previous)
        distribution = self.option_distribution(features, option, step.action_mask)
        state = memory | {"option": option.float()}
        if not explore:
            return distribution.mode(), state, {}
        action = distribution.sample(step.noise[:, 1 + self.count :])
        extras = {"option": option, "previous_option": previous, "has_ended": has_ended}
        return action, state, extras | {"log_prob": distribution.log_prob(action)}
