"""The contract for addons."""

from typing import TYPE_CHECKING

from tensordict import TensorDict
from torch import Tensor, nn

from rl_lightning.core.schedules import Schedule
from rl_lightning.core.settings import BUILT, RemembersSettings, Stage
from rl_lightning.core.specs import Spec

if TYPE_CHECKING:
    from rl_lightning.nn.policies.encoding import Informant
    from rl_lightning.training.module import RLModule


class Addon(RemembersSettings, nn.Module):
    """Changes a batch or adds a loss, in any module that is given it in `addons=`.

    Override what you need. An addon's parameters are trained, saved and all-reduced with the module's.
    """

    trains_encoder = False
    """An actor-critic then has one encoder, which its actor reads without training it."""
    has_memory = False
    """It reads episodes in order, so PPO's minibatches must be sequences."""
    info: dict[str, str] = {}  # noqa: RUF012
    """Numbers that each step's `info` must hold, with what each means. Batches have them under `info`."""
    is_attached = False
    argument_mend = "Pass {name}=... to the constructor of a new addon."

    def settings_stage(self) -> Stage:
        return BUILT if self.is_attached else Stage.NEW

    def build(self, spec: Spec, feature_size: int) -> None:
        """Make any networks, once `spec.observation_space` and `spec.action_space` are known."""

    def attach(self, module: "RLModule") -> None:
        """After `build`, for one that needs more of its module, such as `policy_encoder()`."""

    def follow_settings(self, module: "RLModule") -> None:
        """After a setting of the module has been assigned. An error refuses the assignment."""

    def begin(self, module: "RLModule") -> None:
        """At the start of training: the place to call `module.add_side_update`."""

    def end(self) -> None:
        """Drop what belongs to one run."""

    def schedules(self) -> list[Schedule]:
        """Those that it follows, which need a run of known length."""
        return []

    def is_ready(self) -> bool:
        """Until it is, PPO only collects. With replay, `warmup_steps` does that."""
        return True

    def informant(self, module: "RLModule", spec: Spec) -> "Informant | None":
        """Before `build`: a network whose outputs the policy of PPO is to read beside its features."""
        return None

    def learn(self, module: "RLModule") -> None:
        """After the module has learned from a collection: the place to step an update of its own."""

    def transform_collection(self, batch: TensorDict) -> TensorDict:
        """Change fresh `[T, B]` experience before targets are computed: the place for a reward bonus.

        PPO honours two more fields: a `discount` per step in place of gamma, and an `extra_advantage`.
        """
        return batch

    def transform_minibatch(self, batch: TensorDict) -> TensorDict:
        """Change a minibatch on its way into the loss: the place for augmentation."""
        return batch

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        """Named scalars to add to the loss, given the `[T, B, feature_size]` features of the policy."""
        return {}
