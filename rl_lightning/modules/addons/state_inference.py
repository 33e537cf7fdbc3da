"""A classifier of what the env hides, whose belief the policy reads."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core import checks
from rl_lightning.core.checks import Count
from rl_lightning.core.policy import unprefixed
from rl_lightning.core.settings import BUILT
from rl_lightning.core.specs import Spec
from rl_lightning.nn.functional.masked import masked_mean
from rl_lightning.nn.functional.values import value_of
from rl_lightning.nn.policies.encoding import Informant
from rl_lightning.nn.policies.unrolling import first_state, steps_of
from rl_lightning.training.addon import Addon

if TYPE_CHECKING:
    from rl_lightning.training.module import RLModule


class StateInference(Addon):
    """Learns a label that the env gives during training only. For PPO and its relatives.

    The belief that an action was chosen on is trained against the `info` of the step that the action makes.
    Rewards do not train the classifier, and a trained policy needs no label.

    Args:
        classes: how many values the label has, counting from 0.
        label: its key in `info`.
        recurrent: it has an LSTM over observations and actions, and over rewards if the module's
            `reads_reward` says so: True for 64 units, or a size.
        hidden_sizes: the layers of its MLP.
        coef: the weight of its cross-entropy.
    """

    def __init__(
        self,
        *,
        classes: Count = 2,
        label: str = "label",
        recurrent: bool | int = True,
        hidden_sizes: Sequence[int] = (64,),
        coef: float = 1.0,
    ) -> None:
        super().__init__()
        self.classes = self.changeable("classes", classes, checks.count, 2, until=BUILT)
        self.label = self.changeable("label", label, checks.as_given, until=BUILT)
        self.memory_size = checks.memory_size(recurrent)
        self.hidden_sizes = self.changeable("hidden_sizes", hidden_sizes, checks.sizes, until=BUILT)
        self.coef = self.changeable("coef", coef, checks.number, 0)
        self.has_memory = bool(self.memory_size)
        self._describe_label()
        self._classifier: tuple[Informant, ...] = ()  # In a tuple, since its weights are the policy's.

    def apply_setting(self, name: str, value: Any) -> None:
        super().apply_setting(name, value)
        self._describe_label()

    def _describe_label(self) -> None:
        self.info = {self.label: f"the hidden label, a whole number from 0 to {self.classes - 1}"}

    def informant(self, module: "RLModule", spec: Spec) -> Informant:
        encoder = module.make_encoder(spec)
        self._classifier = (Informant(spec, encoder, self.memory_size, self.hidden_sizes, self.classes),)
        return self._classifier[0]

    def attach(self, module: "RLModule") -> None:
        if not self._classifier:
            raise ValueError(
                f"StateInference works with PPOModule and its relatives, not {type(module).__name__}."
            )
        informants = [part for part in module.policy.modules() if isinstance(part, Informant)]
        self._name = f"informant{informants.index(self._classifier[0])}"

    def transform_collection(self, batch: TensorDict) -> TensorDict:
        labels = batch["info", self.label][batch["valid"]]
        if len(wrong := labels[(labels < 0) | (labels >= self.classes) | (labels % 1 != 0)]):
            raise ValueError(
                f"The env gave info[{self.label!r}]={float(wrong[0]):g}, which must be "
                f"{self.info[self.label]}. Set StateInference's classes to their number."
            )
        return batch

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        logits, _ = self._classifier[0](*steps_of(batch), unprefixed(self._name, first_state(batch)))
        label, valid = batch["info", self.label].long(), batch["valid"]
        return {
            f"{self.label}_inference": -self.coef
            * masked_mean(value_of(logits.log_softmax(-1), label), valid),
            f"train/{self.label}_accuracy": masked_mean((logits.argmax(-1) == label).float(), valid),
        }
