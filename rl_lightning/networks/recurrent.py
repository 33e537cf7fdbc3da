"""The recurrent core that acting and learning share."""

import torch
from torch import Tensor, nn

from rl_lightning.core.policy import State
from rl_lightning.networks.layers import orthogonal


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
