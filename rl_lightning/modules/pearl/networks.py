"""A latent that stands for the task, from the steps seen in it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rl_lightning.nn import LSTMCore, ObservationEncoder, RunningMoments, State, mlp, symlog

_KEY_SIZE = 32
_UNSEEN = -1e30


class CausalAttention(nn.Module):
    """Each step reads the latest `span` steps, itself among them, as in SNAIL (arXiv:1707.03141)."""

    size = _KEY_SIZE

    def __init__(self, inputs: int, hidden_sizes: Sequence[int], span: int) -> None:
        super().__init__()
        self._span = span
        self.projection = mlp(inputs, hidden_sizes, 3 * self.size)

    def initial_state(self, count: int) -> State:
        """The key and value of each of the latest steps, oldest first, and which of those places are used."""
        like = next(self.parameters())
        widths = {"pairs": self._span * 2 * self.size, "filled": self._span}
        return {name: like.new_zeros(count, width) for name, width in widths.items()}

    def forward(self, steps: Tensor, state: State) -> tuple[Tensor, State]:
        """What each of `[T, B, inputs]` steps reads, and the state after the last."""
        length, span = len(steps), self._span
        query, pairs = self.projection(steps).float().transpose(0, 1).split([self.size, 2 * self.size], -1)
        pairs = torch.cat([state["pairs"].unflatten(1, (span, -1)), pairs], 1)
        filled = torch.cat([state["filled"], torch.ones_like(query[..., 0])], 1)
        places = torch.arange(span + length, device=steps.device)
        age = places[span:, None] - places
        is_seen = (age >= 0) & (age < span) & (filled[:, None] > 0)
        keys, values = pairs.chunk(2, dim=-1)
        weights = torch.where(is_seen, query @ keys.transpose(1, 2) / self.size**0.5, _UNSEEN).softmax(-1)
        after = {"pairs": pairs[:, length:].flatten(1), "filled": filled[:, length:]}
        return (weights @ values).transpose(0, 1), after


class TaskEncoder(nn.Module):
    """With no steps the belief is a standard normal. Each then multiplies it by a Gaussian factor.

    Args:
        memory_size: a step's factor comes from an LSTM that has read those before it too. With a single
            factor at the end, the KL would silence the belief before the critics had found a use for it.
        attention_span: it comes from the step, and from what that reads of so many by attention.
        is_gaussian: otherwise each step gives a code in place of a factor, and the latent is their mean.
    """

    def __init__(
        self,
        encoder: ObservationEncoder,
        action_size: int,
        sizes: Sequence[int],
        size: int,
        memory_size: int = 0,
        attention_span: int = 0,
        is_gaussian: bool = True,
        normalize_rewards: bool = False,
    ) -> None:
        super().__init__()
        self.encoder, self.size, self._is_gaussian = encoder, size, is_gaussian
        self.reward_moments = RunningMoments(()) if normalize_rewards else None
        inputs = 2 * encoder.size + action_size + 1
        self.core = LSTMCore(inputs, memory_size) if memory_size else None
        self.attention = CausalAttention(inputs, sizes[:1], attention_span) if attention_span else None
        read = CausalAttention.size if attention_span else 0
        self.mlp = mlp(memory_size or inputs + read, sizes, 2 * size if is_gaussian else size)

    def initial_state(self, count: int) -> State:
        evidence = next(self.mlp.parameters()).new_zeros(count, 2 * self.size)
        reader = self.core or self.attention
        return {"evidence": evidence} | ({} if reader is None else reader.initial_state(count))

    def describe(
        self, features: Tensor, action: Tensor, reward: Tensor, later: Tensor, has_ended: Tensor
    ) -> Tensor:
        """A step as `absorb` takes it. Like a policy, it never sees an episode's last observation."""
        change = (later - features) * ~has_ended.unsqueeze(-1)
        reward = symlog(reward) if self.reward_moments is None else self.reward_moments(reward)
        return torch.cat([features, action, reward.unsqueeze(-1), change], -1)

    def absorb(self, state: State, steps: Tensor, counts: Tensor | None = None) -> State:
        """The state after `[T, B, size]` steps. Where `counts`, which is `[B]`, is false, it is as before."""
        after: State = {}
        if self.core is not None:
            each = self.core(steps, torch.zeros_like(steps[..., 0], dtype=torch.bool), state)
            steps, after = each["hidden"], {name: part[-1] for name, part in each.items()}
        if self.attention is not None:
            read, after = self.attention(steps, state)
            steps = torch.cat([steps, read], -1)
        after = {"evidence": state["evidence"] + self._factor(steps).sum(0), **after}
        if counts is None:
            return after
        return {name: torch.where(counts.unsqueeze(-1), part, state[name]) for name, part in after.items()}

    @staticmethod
    def belief(state: State) -> tuple[Tensor, Tensor]:
        """A Gaussian one's mean, and the log of its deviation."""
        precision, pull = state["evidence"].chunk(2, dim=-1)
        return pull / (1 + precision), -0.5 * precision.log1p()

    def latent(self, state: State, normal_noise: Tensor) -> Tensor:
        if self._is_gaussian:
            mean, log_std = self.belief(state)
            return mean + log_std.exp() * normal_noise
        count, total = state["evidence"].chunk(2, dim=-1)
        return total / count.clamp(min=1)

    def _factor(self, inputs: Tensor) -> Tensor:
        """Its precision, and its mean times that: the terms that add up when Gaussians multiply."""
        outputs = self.mlp(inputs).float()
        if not self._is_gaussian:
            return torch.cat([torch.ones_like(outputs), outputs], -1)
        mean, sureness = outputs.chunk(2, dim=-1)
        precision = sureness.clamp(-10, 8).exp()
        return torch.cat([precision, precision * mean], -1)
