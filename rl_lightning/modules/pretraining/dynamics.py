"""A one-step model of an env with Box observations."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core import checks, recipes
from rl_lightning.core.actions import encode_actions
from rl_lightning.core.checks import Count
from rl_lightning.core.policy import acting_mode
from rl_lightning.core.schedules import ScheduleLike
from rl_lightning.core.spaces import Tree
from rl_lightning.core.specs import Spec
from rl_lightning.modules.pretraining.base import PretrainingModule
from rl_lightning.nn.heads import ActionEncoder, FlatActions
from rl_lightning.nn.layers import relu_mlp
from rl_lightning.nn.observations import ObservationEncoder
from rl_lightning.nn.policies.predict import read_observation
from rl_lightning.training.addon import Addon
from rl_lightning.training.requirements import require_bounds
from rl_lightning.training.saved_encoder import EncoderLike


class DynamicsModule(PretrainingModule):
    """An MLP from observation and action to the next observation and the reward, under squared error.

    Box actions must be bounded. The other arguments are as in `RLModule`.

    Args:
        residual: the MLP gives the change in the observation.
        batch_size: transitions in a minibatch, per rank.
        hidden_sizes: its layers. None is (128, 128).
    """

    default_env = "rl_lightning/PointMass-v0"

    def __init__(
        self,
        *,
        residual: bool = True,
        batch_size: Count = 256,
        hidden_sizes: Sequence[int] | None = None,
        learning_rate: ScheduleLike = 1e-3,
        max_grad_norm: float | None = 10.0,
        encoder: EncoderLike | None = None,
        normalize_observations: bool = False,
        normalize_rewards: bool = False,
        addons: Sequence[Addon] = (),
        optimizer: recipes.FactoryLike = "Adam",
        optimizer_kwargs: dict[str, Any] | None = None,
        compiled: bool | str = "auto",
    ) -> None:
        # Each is named, since this model has no use for the latent and the convolutions of its base.
        super().__init__(
            batch_size=batch_size,
            hidden_sizes=hidden_sizes,
            learning_rate=learning_rate,
            max_grad_norm=max_grad_norm,
            encoder=encoder,
            normalize_observations=normalize_observations,
            normalize_rewards=normalize_rewards,
            addons=addons,
            optimizer=optimizer,
            optimizer_kwargs=optimizer_kwargs,
            compiled=compiled,
        )
        self.residual = self.changeable("residual", residual, checks.flag)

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
        self.mlp = relu_mlp(inputs, self.hidden_sizes or (128, 128), self.states.size + 1)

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
        spec = self.built_spec()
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
        if self.reward_normalizer is not None:
            reward = reward * self.reward_normalizer.moments.deviation()
        leaves = spec.observations.unnest(self.states.to_tree(state.cpu()))
        return spec.observations.assemble([leaf.numpy() for leaf in leaves]), reward.cpu().numpy()
