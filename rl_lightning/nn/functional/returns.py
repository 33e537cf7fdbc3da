"""Returns and advantages over `[T, B]` rollouts."""

import torch
from torch import Tensor


def generalized_advantages(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float | Tensor,
    gae_lambda: float,
) -> Tensor:
    """GAE (Schulman et al. 2016, arXiv:1506.02438).

    A time limit is not an end: a truncated step bootstraps from `next_value`, and only a terminated one
    does not. The sum over later steps stops at both.

    Args:
        reward, value, terminated, truncated: `[T, B]`, or `[T, B, S]` for S reward streams.
        next_value: the value of each step's true successor, never of a reset observation.
        gamma: a number, or a tensor that broadcasts, such as `[S]`.
    """
    errors = reward + gamma * torch.where(terminated, 0.0, next_value) - value
    decays = gamma * gae_lambda * (~(terminated | truncated)).to(errors.dtype)
    return _discounted_sums(errors, decays.expand_as(errors))


def _discounted_sums(terms: Tensor, decays: Tensor) -> Tensor:
    """`sums[t] = terms[t] + decays[t] * sums[t + 1]`. Each of log T rounds doubles the reach."""
    reach = 1
    while reach < len(terms):
        terms = torch.cat([torch.addcmul(terms[:-reach], decays[:-reach], terms[reach:]), terms[-reach:]])
        decays = torch.cat([decays[:-reach] * decays[reach:], decays[-reach:]])
        reach *= 2
    return terms


def returns_so_far(reward: Tensor, first: Tensor, gamma: float, carried: Tensor) -> Tensor:
    """Each episode's rewards up to each step, with older ones discounted.

    Args:
        reward, first: `[T, B]`.
        carried: `[B]`, the last row of the result for the rollout before.
    """
    terms, decays = torch.cat([reward.flip(0), carried[None]]), torch.cat([~first.flip(0), first[:1]])
    return _discounted_sums(terms, gamma * decays.to(terms.dtype))[:-1].flip(0)


def n_step_returns(
    reward: Tensor, value: Tensor, terminated: Tensor, valid: Tensor, gamma: float, n_step: int
) -> Tensor:
    """The `[T - n_step, B]` returns of sequences that each lie in one episode.

    Args:
        reward, value, terminated, valid: `[T, B]`. The first place that is not valid holds the value of the
            last step's successor, from which a return that a time limit cuts short bootstraps.
    """
    discount = gamma * ~terminated
    returns = value
    for _ in range(n_step):
        steps = len(returns) - 1
        returns = torch.where(valid[:steps], reward[:steps] + discount[:steps] * returns[1:], value[:steps])
    return returns


def lambda_returns(reward: Tensor, next_value: Tensor, discount: Tensor, gae_lambda: float) -> Tensor:
    """TD(lambda) returns of `[T, B]` steps, whose `discount` includes the chance that the episode goes on."""
    returns = [next_value[-1]]
    partial = reward + discount * (1 - gae_lambda) * next_value
    for own, decay in zip(partial.unbind()[::-1], (discount * gae_lambda).unbind()[::-1], strict=True):
        returns.append(torch.addcmul(own, decay, returns[-1]))
    return torch.stack(returns[:0:-1])
