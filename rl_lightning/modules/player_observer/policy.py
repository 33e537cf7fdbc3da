"""A player that sees only what an observer chooses to read."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rl_lightning.nn import Actor, Policy, State, Step, Tree, prefixed, unprefixed


def view_space(features: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, (2 * features,))


def view_of(observation: Tensor, reads: Tensor) -> Tensor:
    """The features that are read and 0 for the others, followed by which are which."""
    return torch.cat([observation * reads, reads.float()], -1)


class PlayerAndObserver(Policy):
    """The observer sees the player's last view. If it saw the features, it could signal them for free.

    It records that `last_view`, what it `reads`, and its `observer_log_prob`.
    """

    def __init__(self, player: Actor, observer: Actor, features: int) -> None:
        super().__init__()
        self.player, self.observer, self._features = player, observer, features

    def show_reward(self, is_shown: bool) -> None:
        self.player.show_reward(is_shown)
        self.observer.show_reward(is_shown)
        self.reads_reward = self.player.reads_reward

    def initial_state(self, count: int) -> State:
        view = self.is_warming_up.new_zeros(count, 2 * self._features).float()
        own = prefixed("observer", self.observer.initial_state(count))
        return self.player.initial_state(count) | own | {"view": view}

    def draw_noise(self, generator: np.random.Generator, steps: int) -> np.ndarray:
        return np.concatenate([each.draw_noise(generator, steps) for each in (self.observer, self.player)], 1)

    def act(self, step: Step, state: State, explore: bool) -> tuple[Tree, State, dict[str, Tensor]]:
        last_view, split = state["view"] * ~step.first.unsqueeze(-1), 2 * self._features
        asked = step._replace(
            observation=last_view,
            previous_action=last_view[:, self._features :].long(),
            action_mask=torch.ones_like(last_view, dtype=torch.bool),
            noise=step.noise[:, :split],
        )
        reads, observers, recorded = self.observer.act(asked, unprefixed("observer", state), explore)
        view = view_of(step.observation, reads)
        shown = step._replace(observation=view, noise=step.noise[:, split:])
        action, players, extras = self.player.act(shown, state, explore)
        extras |= prefixed("observer", recorded) | {"reads": reads, "last_view": last_view}
        return action, players | prefixed("observer", observers) | {"view": view}, extras

    def assess(self, state: State, next_observation: Tree) -> dict[str, Tensor]:
        reads = state["view"][:, self._features :]
        return {f"reads/{index}": column for index, column in enumerate(reads.unbind(1))}
