"""What the modules that predict observations share: forecasts for users, and films of them."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.nn import Tree, acting_mode, encode_actions, films, is_grid, read_observation
from rl_lightning.training.module import RLModule

_FILMED_SEQUENCES = 6
_FILMED_STEPS = 32


class Forecaster(RLModule):
    """Its policy has an `action_encoder`."""

    imagined_share = 0.75
    """Of a film's steps. Those before are each predicted from a real observation."""

    def successors(self, known: Tree, count: int, actions: Tensor) -> Tree:
        """The observation after each of `[T, B]` encoded actions, given the first `count` before them."""
        raise NotImplementedError

    def forecast(self, observations: Any, actions: Any) -> Any:
        """The observation that the model expects after each action of one episode.

        Each real observation is used to predict the next. When they run out, the model goes on from its own
        predictions. A model with random latents gives another draw at each call.

        Args:
            observations: a batch of raw ones, in order: from before the first action, the second, and so on.
            actions: a batch of at least as many, in the env's own space.
        """
        spec = self.built_spec().public
        known, _ = read_observation(spec, observations)
        taken = encode_actions(spec.actions, actions)
        count, steps = len(known[0]), len(taken[0])
        if not 0 < count <= steps:
            raise ValueError(
                f"forecast needs from 1 to {steps} observations for {steps} actions, not {count}."
            )

        def sequence(leaves: list[np.ndarray]) -> list[Tensor]:
            return [torch.tensor(leaf, device=self.device).unsqueeze(1) for leaf in leaves]

        with acting_mode(self):
            codes = self._encode_actions(spec.actions.nest(sequence(taken)), torch.Size((steps, 1)))
            predicted = self.successors(spec.observations.nest(sequence(known)), count, codes)
        leaves = spec.observations.unnest(predicted)
        return spec.observations.assemble([leaf[:, 0].cpu().numpy() for leaf in leaves])

    def pictures(self, batch: TensorDict) -> dict[str, Tensor]:
        """For each part that is a grid: real frames above, the model's below, and sequences side by side."""
        layout, batch = self.built_spec().public.observations, batch[: _FILMED_STEPS + 1]
        # Those that stay longest in one episode, and only as far as all of them do.
        lasting = (batch["valid"][:-1] & ~batch["first"][1:]).cumprod(0).sum(0)
        lasting, columns = lasting.topk(min(_FILMED_SEQUENCES, len(lasting)))
        steps = int(lasting[0])
        if not steps or not any(map(is_grid, layout.leaves)):
            return {}
        batch = batch[: steps + 1, columns[lasting == steps]]
        count = max(round(steps * (1 - self.imagined_share)), 1)
        codes = self._encode_actions(batch[:-1]["action"], batch[:-1].shape)
        predicted = self.successors(batch[:count]["observation"], count, codes)
        return films("forecast", layout, batch[1:]["observation"], predicted)

    def _encode_actions(self, action: Tree, leading: torch.Size) -> Tensor:
        policy: Any = self.policy
        return policy.action_encoder(action, leading)
