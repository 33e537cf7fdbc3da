"""Pixel control (Jaderberg et al. 2017, arXiv:1611.05397)."""

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_lightning.core.declarations import setting
from rl_lightning.modules.pretraining.base import PretrainingModule
from rl_lightning.nn import (
    ObservationEncoder,
    Spec,
    acting_mode,
    normed_mlp,
    require_discrete,
    require_picture,
    target_copy,
)


class PixelControlModule(PretrainingModule):
    """Q-learning for each cell of the picture, rewarded by how much the cell changes.

    It needs Discrete actions and one picture of bytes.
    """

    cell_size: int = setting(
        4, "the side of a cell, in pixels. A rim that is too narrow for one is left out.", until="built"
    )
    tau: float = setting(0.01, "how far each update moves the target networks.", low=0, high=1)
    gamma = 0.9
    omits = ("normalize_rewards",)

    def build_heads(self, spec: Spec, encoder: ObservationEncoder) -> None:
        require_discrete(self, spec)
        self.grid = require_picture(self, spec)
        self.cells = self.grid.height // self.cell_size, self.grid.width // self.cell_size
        if not all(self.cells):
            raise ValueError(
                f"cell_size={self.cell_size} is larger than the picture, {spec.observation_space}."
            )
        # Dueling: an advantage for each action, and then the state's value.
        outputs = (spec.masks.size + 1) * self.cells[0] * self.cells[1]
        self.head = normed_mlp(encoder.size, self.sizes, outputs, output_gain=0.1)
        self.target_encoder, self.target_head = target_copy(encoder), target_copy(self.head)

    def target_networks(self) -> dict[nn.Module, nn.Module]:
        return {self.target_encoder: self.encoder, self.target_head: self.head}

    def values(self, features: Tensor, head: nn.Module | None = None) -> Tensor:
        """`[..., actions, cells]`, with the cells row by row."""
        outputs = (head or self.head)(features).float().unflatten(-1, (-1, self.cells[0] * self.cells[1]))
        advantages = outputs[..., :-1, :]
        return outputs[..., -1:, :] + advantages - advantages.mean(-2, keepdim=True)

    def changes(self, batch: TensorDict) -> Tensor:
        """The mean absolute change of each cell, from 0 to 1, as `[N, cells]`."""
        (rows, columns), size = self.cells, self.cell_size
        change = (batch["next_observation"][0].float() - batch["observation"][0].float()).abs()
        maps = self.grid.to_maps(change)[:, : rows * size, : columns * size]
        return maps.reshape(-1, rows, size, columns, size * self.grid.channels).mean((2, 4)).flatten(1) / 255

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        step = batch[0]
        with acting_mode(self):
            future = self.values(self.target_encoder(step["next_observation"]), self.target_head)
            best = torch.where(step["next_action_mask"].unsqueeze(-1), future, -1e30).amax(1)
            target = self.changes(batch) + step["discount"].unsqueeze(-1) * best
        value = self.values(features[0]).gather(1, step["action"][:, None, None].expand(-1, 1, best.shape[1]))
        return {
            "value": 0.5 * (value[:, 0] - target).square().sum(-1).mean(),
            "train/value": value.detach().mean(),
        }
