"""SAC's maths, for any actor and critics. A `latent`, such as a skill, is read beside the features."""

from tensordict import TensorDict
from torch import Tensor

from rl_lightning.nn import Critics, SquashedActor, acting_mode, critic_terms, with_latent


def soft_value(
    actor: SquashedActor,
    own: Tensor,
    critics: Critics,
    seen: Tensor,
    temperature: Tensor | float,
    latent: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """An estimate from one draw, and that draw's log-probability. `own` and `seen` are features."""
    action, log_prob = actor.sample(with_latent(own, latent))
    return critics.lowest(with_latent(seen, latent), action) - temperature * log_prob, log_prob


def soft_target(
    batch: TensorDict,
    reward: Tensor,
    actor: SquashedActor,
    targets: Critics,
    temperature: Tensor | float,
    latent: Tensor | None = None,
) -> Tensor:
    with acting_mode(actor), acting_mode(targets):
        own, seen = (each.encoder(batch["next_observation"]) for each in (actor, targets))
        return reward + batch["discount"] * soft_value(actor, own, targets, seen, temperature, latent)[0]


def bellman_terms(
    batch: TensorDict, actor: SquashedActor, critics: Critics, seen: Tensor, target: Tensor
) -> dict[str, Tensor]:
    values = critics(seen, actor.actions.from_tree(batch["action"], batch.shape))
    return critic_terms(values, target, batch["weight"], scale=0.5)
