"""Policies that keep to one skill for an episode."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.nn import (
    Activation,
    ObservationEncoder,
    Policy,
    Spec,
    SquashedActor,
    State,
    Step,
    Tree,
    with_latent,
)

_PRIOR_TRIES = 0.1  # A skill that has not been tried counts as half a success.


def one_hot(index: Tensor, count: int) -> Tensor:
    return (index.unsqueeze(-1) == torch.arange(count, device=index.device)).float()


class SkillActor(SquashedActor):
    """The policy of training. It draws skills uniformly, and records the `skill`."""

    def __init__(
        self,
        spec: Spec,
        encoder: ObservationEncoder,
        sizes: Sequence[int],
        count: int,
        activation: Activation | None = None,
    ) -> None:
        super().__init__(spec, encoder, sizes, activation, latent_size=count)
        self.count = count

    def initial_state(self, count: int) -> State:
        return {"skill": self.is_warming_up.new_zeros(count).float()}

    def draw_noise(self, generator: np.random.Generator, steps: int) -> np.ndarray:
        skill = generator.integers(self.count, size=steps)[:, None]
        return np.concatenate([skill, super().draw_noise(generator, steps)], axis=1)

    def act(self, step: Step, state: State, explore: bool) -> tuple[Tree, State, dict[str, Tensor]]:
        skill = torch.where(step.first, step.noise[:, 0], state["skill"])
        action = self.perform(step.observation, skill, step.noise[:, 1:])
        return self.actions.to_tree(action), {"skill": skill}, {"skill": skill.long()}

    def perform(self, observation: Tree, skill: Tensor, noise: Tensor | None) -> Tensor:
        return self.choose(with_latent(self.encoder(observation), one_hot(skill, self.count)), noise)


class SkillMixture(Policy):
    """The policy outside training. Each episode draws a skill, and one of the first `filled` actors.

    With no noise it takes the first actor, and the skill that has succeeded most, or else the first.

    Args:
        success_return: an episode that earns more has succeeded, and its skill is then drawn more often.
    """

    draws_in_evaluation = True
    filled: Tensor
    chosen: Tensor
    """The skill of every episode, or -1 to draw them."""

    def __init__(
        self, actors: Sequence[SkillActor], success_return: float | None = None, adaptation_episodes: int = 0
    ) -> None:
        super().__init__()
        self.actors: Any = nn.ModuleList(actors)
        self._count, self._success_return = actors[0].count, success_return
        self.reads_reward = self.outlives_episodes = success_return is not None
        self.adaptation_episodes = adaptation_episodes
        self.register_buffer("filled", torch.tensor(1))
        self.register_buffer("chosen", torch.tensor(-1), persistent=False)

    def initial_state(self, count: int) -> State:
        zeros = self.filled.new_zeros(count).float()
        state = {"skill": zeros, "actor": zeros.clone()}
        if self.outlives_episodes:
            state |= {name: zeros[:, None].repeat(1, self._count) for name in ("tries", "successes")}
            state["earned"] = zeros.clone()
        return state

    def draw_noise(self, generator: np.random.Generator, steps: int) -> np.ndarray:
        own = generator.random((steps, 1)), generator.gumbel(size=(steps, self._count))
        return np.concatenate([*own, self.actors[0].draw_noise(generator, steps)[:, 1:]], axis=1)

    def act(self, step: Step, state: State, explore: bool) -> tuple[Tree, State, dict[str, Tensor]]:
        first, state = step.first, dict(state)
        scores = torch.zeros_like(one_hot(state["skill"], self._count))
        if self._success_return is not None:
            earned = state["earned"] + step.previous_reward
            has_succeeded = first & (earned > self._success_return) & (state["tries"].sum(-1) > 0)
            state["successes"] = (
                state["successes"] + one_hot(state["skill"], self._count) * has_succeeded[:, None]
            )
            state["earned"] = earned * ~first
            scores = ((state["successes"] + _PRIOR_TRIES / 2) / (state["tries"] + _PRIOR_TRIES)).log()
        actor = torch.zeros_like(state["actor"])
        if step.noise.shape[1]:
            actor, scores = (
                (step.noise[:, 0] * self.filled).floor(),
                scores + step.noise[:, 1 : 1 + self._count],
            )
        skill = torch.where(first, scores.argmax(-1).float(), state["skill"])
        state["skill"] = skill = torch.where(self.chosen < 0, skill, self.chosen.float())
        state["actor"] = torch.where(first, actor.minimum(self.filled - 1.0), state["actor"])
        if self._success_return is not None:
            state["tries"] = state["tries"] + one_hot(skill, self._count) * first[:, None]
        noise = step.noise[:, 1 + self._count :] if explore else None
        each = torch.stack([actor.perform(step.observation, skill, noise) for actor in self.actors], -1)
        action = (each * one_hot(state["actor"], len(self.actors)).unsqueeze(1)).sum(-1)
        return self.actors[0].actions.to_tree(action), state, {}
