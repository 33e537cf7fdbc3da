"""The contract for addons."""

from tensordict import TensorDict
from torch import Tensor, nn

from rl_lightning.core.recipes import RemembersArguments
from rl_lightning.core.specs import Spec


class Addon(RemembersArguments, nn.Module):
    """Changes a batch or adds a loss, in any module that is given it in `addons=`.

    Override what you need. An addon's parameters are trained, saved and all-reduced with the module's.
    """

    def build(self, spec: Spec, feature_size: int) -> None:
        """Make any networks, once `spec.observation_space` and `spec.action_space` are known."""

    def transform_collection(self, batch: TensorDict) -> TensorDict:
        """Change fresh `[T, B]` experience before targets are computed: the place for a reward bonus."""
        return batch

    def transform_minibatch(self, batch: TensorDict) -> TensorDict:
        """Change a minibatch on its way into the loss: the place for augmentation."""
        return batch

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        """Named scalars to add to the loss, given the `[T, B, feature_size]` features of the policy."""
        return {}
