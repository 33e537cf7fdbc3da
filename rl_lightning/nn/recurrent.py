"""The recurrent cores that acting and learning share."""

import math

import torch
from torch import Tensor, nn

from rl_lightning.core.policy import State
from rl_lightning.nn.layers import orthogonal
from rl_lightning.nn.maps import Conv


class LSTMCore(nn.Module):
    """An LSTM written out, since `nn.LSTM` cannot forget in the middle of a sequence."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.from_input = orthogonal(nn.Linear(inputs, 4 * size), gain=1.0)
        self.from_hidden = orthogonal(nn.Linear(size, 4 * size, bias=False), gain=1.0)
        with torch.no_grad():
            self.from_input.bias[size : 2 * size] = 1.0  # The forget gate starts open.

    def initial_state(self, count: int) -> State:
        return {name: self.from_hidden.weight.new_zeros(count, self.size) for name in ("hidden", "cell")}

    def forward(self, inputs: Tensor, first: Tensor, state: State) -> State:
        """The state after every step, as `[T, B, size]`. Its `hidden` part is the output.

        Args:
            inputs: `[T, B, inputs]`.
            first: `[T, B]`. Where true, the step starts from a blank state.
            state: `[B, size]`, from before the first step.
        """
        hidden, cell = state["hidden"], state["cell"]
        keeps = (~first).unsqueeze(-1).float()
        hiddens, cells = [], []
        for drive, keep in zip(self.from_input(inputs).unbind(), keeps.unbind(), strict=True):
            write, forget, candidate, read = (drive + self.from_hidden(hidden * keep)).chunk(4, dim=-1)
            cell = forget.sigmoid() * (cell * keep) + write.sigmoid() * candidate.tanh()
            hidden = read.sigmoid() * cell.tanh()
            hiddens.append(hidden)
            cells.append(cell)
        return {"hidden": torch.stack(hiddens), "cell": torch.stack(cells)}


class ConvGRUCore(nn.Module):
    """As `LSTMCore`, with a memory of maps. Inputs are flattened maps of that `shape`, and then an action."""

    def __init__(self, shape: tuple[int, int, int], actions: int) -> None:
        super().__init__()
        self.size, self._shape, channels = math.prod(shape), shape, shape[2]
        # In this layer the action chooses among shifted views, and so moves the memory along with the agent.
        # Whether it does move can depend on something at the far side, so that choice sees the whole input.
        self.from_input = Conv(channels, 2 * channels, 3, padding=1)
        self.from_hidden = Conv(channels, 2 * channels, 3, padding=1, bias=False)
        self.from_action = nn.Linear(actions, 2 * channels, bias=False)
        self.summary = nn.Linear(self.size, 2 * channels)
        self.choice = nn.Sequential(
            nn.LayerNorm(2 * channels, 1e-3), nn.SiLU(), nn.Linear(2 * channels, 2 * channels)
        )
        self.gates = nn.Sequential(
            nn.LayerNorm(2 * channels, 1e-3),
            nn.SiLU(),
            Conv(2 * channels, 3 * channels, 1, bias=False),
            nn.LayerNorm(3 * channels, 1e-3),
        )

    def initial_state(self, count: int) -> State:
        return {"hidden": self.from_action.weight.new_zeros(count, self.size)}

    def forward(self, inputs: Tensor, first: Tensor, state: State) -> State:
        rows = inputs.flatten(0, 1)
        maps, action = rows[:, : self.size], rows[:, self.size :]
        choice = self.choice(self.summary(maps) + self.from_action(action))[:, None, None]
        drives = (self.from_input(maps.unflatten(1, self._shape)) + choice).unflatten(0, first.shape)
        hidden, hiddens = state["hidden"].unflatten(1, self._shape), []
        for drive, keep in zip(drives.unbind(), (~first).float().unbind(), strict=True):
            hidden = hidden * keep[:, None, None, None]
            hiddens.append(hidden := gated_update(hidden, self.gates(drive + self.from_hidden(hidden))))
        return {"hidden": torch.stack(hiddens).flatten(2)}


def gated_update(memory: Tensor, gates: Tensor) -> Tensor:
    """A GRU's next memory, from `gates` three times its size. At first it keeps most of the old one."""
    reset, candidate, update = gates.to(memory.dtype).chunk(3, dim=-1)
    return memory + (update - 1).sigmoid() * ((reset.sigmoid() * candidate).tanh() - memory)
