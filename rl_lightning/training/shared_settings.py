"""Groups of settings that several kinds of algorithm inherit."""

from collections.abc import Callable, Sequence
from typing import Any

from rl_lightning.core.declarations import setting
from rl_lightning.core.settings import HasSettings
from rl_lightning.nn import Activation, check_activation


class ActivationSetting(HasSettings):
    activation_fn: Activation | None = setting(
        None,
        'what follows each hidden layer of the MLPs that act and estimate values: a name such as "relu", or '
        "a class. None is the module's own choice.",
        until="built",
        check=check_activation,
        accepts=str | Callable[..., Any] | None,  # With `nn.Module`, the help would list every subclass.
        must_match=True,
    )


class ActorAndCriticLayers(ActivationSetting):
    critic_hidden_sizes: tuple[int, ...] | None = setting(
        None, "the layers of each critic's MLP. None is the same as the actor's.", until="built"
    )

    def critic_sizes(self, actor_sizes: Sequence[int]) -> Sequence[int]:
        return actor_sizes if self.critic_hidden_sizes is None else self.critic_hidden_sizes
