"""A Gaussian belief about the task, from the steps seen in it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rl_lightning.nn import LSTMCore, ObservationEncoder, State, mlp, symlog


class TaskEncoder(nn.Module):
    """With no steps the belief is a standard normal. Each then multiplies it by a Gaussian factor.

    Args:
        memory_size: a step's factor comes from an LSTM that has read those before it too. With a single
            factor at the end, the KL would silence the belief before the critics had found a use for it.
    """

    def __init__(
        self, encoder: ObservationEncoder, action_size: int, sizes: Sequence[int], size: int, memory_size: int
    ) -> None:
        super().__init__()
        self.encoder, self.size = encoder, size
        inputs = 2 * encoder.size + action_size + 1
        self.core = LSTMCore(inputs, memory_size) if memory_size else None
        self.mlp = mlp(memory_size or inputs, sizes, 2 * size)

    def initial_state(self, count: int) -> State:
        evidence = next(self.mlp.parameters()).new_zeros(count, 2 * self.size)
        return {"evidence": evidence} | ({} if self.core is None else self.core.initial_state(count))

    @staticmethod
    def describe(
        features: Tensor, action: Tensor, reward: Tensor, later: Tensor, has_ended: Tensor
    ) -> Tensor:
        """A step as `absorb` takes it. Like a policy, it never sees an episode's last observation."""
        change = (later - features) * ~has_ended.unsqueeze(-1)
        return torch.cat([features, action, symlog(reward).unsqueeze(-1), change], -1)

    def absorb(self, state: State, steps: Tensor, counts: Tensor) -> State:
        """The state after those of `[T, B, size]` steps that count."""
        memory = {name: part for name, part in state.items() if name != "evidence"}
        if self.core is not None:
            never, outputs = torch.zeros_like(counts[:1]), []
            for step, does_count in zip(steps.unbind(), counts.unsqueeze(-1).unbind(), strict=True):
                after = self.core(step[None], never, memory)
                memory = {
                    name: torch.where(does_count, after[name][0], part) for name, part in memory.items()
                }
                outputs.append(memory["hidden"])
            steps = torch.stack(outputs)
        return {"evidence": state["evidence"] + (self._factor(steps) * counts.unsqueeze(-1)).sum(0), **memory}

    @staticmethod
    def belief(state: State) -> tuple[Tensor, Tensor]:
        """Its mean, and the log of its deviation."""
        precision, pull = state["evidence"].chunk(2, dim=-1)
        return pull / (1 + precision), -0.5 * precision.log1p()

    def _factor(self, inputs: Tensor) -> Tensor:
        """Its precision, and its mean times that: the terms that add up when Gaussians multiply."""
        mean, sureness = self.mlp(inputs).float().chunk(2, dim=-1)
        precision = sureness.clamp(-10, 8).exp()
        return torch.cat([precision, precision * mean], -1)
