"""Acting at random, while a world model watches."""

import torch
from torch import Tensor

from rl_lightning.modules.world_model.networks import Predictor
from rl_lightning.nn import ActionEncoder, State, Step, Tree, UniformPolicy


class Watcher(UniformPolicy):
    """Takes any allowed action. Its state is the model's memory, from which a rollout's training starts.

    Args:
        remembers: keep that memory from one step to the next.
    """

    def __init__(self, predictor: Predictor, action_encoder: ActionEncoder, remembers: bool) -> None:
        super().__init__(action_encoder.layout)
        self.predictor, self.action_encoder = predictor, action_encoder
        self.remembers = remembers

    def initial_state(self, count: int) -> State:
        return self.predictor.core.initial_state(count)

    def watch(self, observation: Tree, action: Tensor, first: Tensor, state: State) -> State:
        """The state after each of `[T, B]` observations and the encoded actions that answered them."""
        return self.predictor(observation, action, first if self.remembers else torch.ones_like(first), state)

    def act(self, step: Step, state: State, explore: bool) -> tuple[Tree, State, dict[str, Tensor]]:
        action, _, _ = super().act(step, state, explore)
        layout = self.predictor.encoder.layout
        observation = layout.nest([leaf[None] for leaf in layout.unnest(step.observation)])
        states = self.watch(
            observation, self.action_encoder(action, step.first.shape)[None], step.first[None], state
        )
        return action, {name: rows[0] for name, rows in states.items()}, {}

    def assess(self, state: State, next_observation: Tree) -> dict[str, Tensor]:
        return {
            "loss": torch.stack([*self.predictor.losses(state["hidden"], next_observation).values()]).sum(0)
        }
