"""What the actor-critics have in common."""

from collections.abc import Iterable
from typing import Any

from tensordict import TensorDict
from torch import Tensor, nn
from torch.optim import Optimizer

from rl_lightning.core.policy import acting_mode
from rl_lightning.core.specs import Spec
from rl_lightning.nn.observations import ObservationEncoder
from rl_lightning.training.module import RLModule
from rl_lightning.training.replay_loop import FeatureLosses


def add_updates(
    module: RLModule,
    critics: Any,
    critic_losses: FeatureLosses,
    actor_losses: FeatureLosses,
    actors: list[Tensor] | None = None,
) -> None:
    """The critics' update and then the actor's, unless either would move the other's parameters.

    Args:
        actors: the actor's parameters, if they are not all of the policy's own.
    """
    policy: Any = module.policy
    optimizers = module.trainer.optimizers
    if (
        len(optimizers) != 2
        or _holds_any(optimizers[0], actors or actor_parameters(policy, critics))
        or _holds_any(optimizers[1], critics.parameters())
    ):
        raise ValueError(
            f"configure_optimizers of {type(module).__name__} must return two optimisers: first one for "
            "`critics` and the addons, then one for `policy`."
        )
    temperature = getattr(module, "log_temperature", None)
    if temperature is not None and not _holds(optimizers[1], temperature):
        raise ValueError(
            "configure_optimizers must give `log_temperature` to the policy's optimiser, or fix ent_coef."
        )
    loop = module.replay_loop
    loop.add_update(critic_losses, lambda batch: critics.encoder(batch["observation"]), optimizers[0])
    loop.add_update(
        actor_losses, lambda batch: policy.encoder(batch["observation"]), optimizers[1], is_main=False
    )


def critics_encoder(module: RLModule, spec: Spec) -> ObservationEncoder:
    """The policy's own if an addon trains that, or if it is frozen. Otherwise another like it."""
    own = module.policy_encoder()
    is_shared = own.is_frozen or any(addon.trains_encoder for addon in module.addons)
    return own if is_shared else module.make_encoder(spec)


def actor_parameters(policy: nn.Module, critics: nn.Module) -> list[Tensor]:
    """A shared encoder belongs to the critics."""
    taken = set(critics.parameters())
    return [parameter for parameter in policy.parameters() if parameter not in taken]


def seen_by_critics(policy: Any, critics: Any, batch: TensorDict, features: Tensor) -> Tensor:
    """The critics' features, with no gradient, given the actor's."""
    if critics.encoder is policy.encoder:
        return features.detach()
    with acting_mode(critics):
        return critics.encoder(batch["observation"])


def _holds_any(optimizer: Optimizer, parameters: Iterable[Tensor]) -> bool:
    return any(_holds(optimizer, parameter) for parameter in parameters)


def _holds(optimizer: Optimizer, parameter: Tensor) -> bool:
    return any(parameter is each for group in optimizer.param_groups for each in group["params"])


def critic_terms(values: list[Tensor], target: Tensor, weight: Tensor, scale: float) -> dict[str, Tensor]:
    """`scale` times the sum of the critics' squared errors. The priority is their mean absolute error."""
    errors = [value - target for value in values]
    squares = sum((error.square() for error in errors[1:]), errors[0].square())
    sizes = sum((error.detach().abs() for error in errors[1:]), errors[0].detach().abs())
    return {
        "critic": scale * (weight * squares).mean(),
        "train/value": values[0].detach().mean(),
        "priority": sizes / len(errors),
    }
