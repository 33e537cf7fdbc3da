"""A one-step model of an env with Box observations."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core.declarations import setting
from rl_lightning.modules.pretraining.base import PretrainingModule
from rl_lightning.nn import (
    ActionEncoder,
    FlatActions,
    ObservationEncoder,
    Spec,
    Tree,
    acting_mode,
    encode_actions,
    mlp,
    read_observation,
    require_bounds,
)


class DynamicsModule(PretrainingModule):
    """An MLP from observation and action to the next observation and the reward, under squared error.

    Box actions must be bounded.
    """

    residual: bool = setting(True, "the MLP gives the change in the observation.")
    batch_size = setting(256, "transitions in a minibatch, per rank.")
    hidden_sizes = setting(None, "the MLP's layers. None is (128, 128).")
    omits = ("gamma", "latent_size", "channels")

    default_env = "rl_lightning/PointMass-v0"

    def default_encoder(self) -> None:
        return None

    def build_heads(self, spec: Spec, encoder: ObservationEncoder) -> None:
        require_bounds(self, spec)
        if others := [
            leaf for leaf in spec.observations.leaves if not (leaf.is_box and leaf.dtype.kind == "f")
        ]:
            raise ValueError(
                f"DynamicsModule predicts floats, but the env's {others[0].label} is {others[0].space}. "
                "WorldModelModule takes any observations."
            )
        self.states, self.action_encoder = (
            FlatActions(spec.observations),
            ActionEncoder(spec.actions, clips=True),
        )
        inputs = encoder.size + self.action_encoder.size
        self.mlp = mlp(inputs, self.hidden_sizes or (128, 128), self.states.size + 1)

    def transition(self, features: Tensor, observation: Tree, action: Tree) -> tuple[Tensor, Tensor]:
        """The flat next observation, and the reward."""
        leading = features.shape[:-1]
        outputs = self.mlp(torch.cat([features, self.action_encoder(action, leading)], -1)).float()
        start = self.states.from_tree(observation, leading) if self.residual else 0
        return start + outputs[..., :-1], outputs[..., -1]

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        state, reward = self.transition(features, batch["observation"], batch["action"])
        return {
            "observation": (state - self.states.from_tree(batch["next_observation"], batch.shape))
            .square()
            .mean(),
            "reward": (reward - batch["reward"]).square().mean(),
        }

    def simulate(self, observations: Any, actions: Any) -> tuple[Any, Any]:
        """The next observations and the rewards, for a batch of raw observations and actions."""
        spec = self.built_spec().public
        seen, taken = read_observation(spec, observations)[0], encode_actions(spec.actions, actions)
        if len(seen[0]) != len(taken[0]):
            raise ValueError(
                f"simulate needs one action for each of {len(seen[0])} observations, not {len(taken[0])}."
            )
        observation, action = (
            layout.nest([torch.tensor(leaf, device=self.device) for leaf in leaves])
            for layout, leaves in ((spec.observations, seen), (spec.actions, taken))
        )
        with acting_mode(self):
            state, reward = self.transition(self.encoder(observation), observation, action)
        leaves = spec.observations.unnest(self.states.to_tree(state.cpu()))
        return spec.observations.assemble([leaf.numpy() for leaf in leaves]), self.in_env_rewards(
            reward
        ).cpu().numpy()
