"""A classifier of what the env hides, whose belief the policy reads."""

from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core import checks
from rl_lightning.core.declarations import setting
from rl_lightning.nn import Informant, Spec, first_state, masked_mean, steps_of, unprefixed, value_of
from rl_lightning.training.addon import Addon, AddonHost


class StateInference(Addon):
    """Learns a label that the env gives during training only. For PPO and its relatives.

    The belief that an action was chosen on is trained against the `info` of the step that the action makes.
    Rewards do not train the classifier, and a trained policy needs no label.
    """

    classes: int = setting(2, "how many values the label has, counting from 0.", low=2, until="built")
    label: str = setting("label", "its key in `info`.", until="built")
    recurrent: bool | int = setting(
        True,
        "it has an LSTM over observations and actions, and over rewards if the module's `reads_reward` says "
        "so: True for 64 units, or a size.",
        until="constructed",
        check=checks.memory_size,
        attribute="memory_size",
    )
    hidden_sizes: tuple[int, ...] = setting((64,), "the layers of its MLP.", until="built")
    coef: float = setting(1.0, "the weight of its cross-entropy.", low=0)

    memory_size: int

    @property
    def has_memory(self) -> bool:  # type: ignore[override]
        return bool(self.memory_size)

    @property
    def info(self) -> dict[str, str]:  # type: ignore[override]
        return {self.label: f"the hidden label, a whole number from 0 to {self.classes - 1}"}

    def informant(self, module: AddonHost, spec: Spec) -> Informant:
        encoder = module.make_encoder(spec)
        # In a tuple, since its weights are the policy's.
        self._classifier = (Informant(spec, encoder, self.memory_size, self.hidden_sizes, self.classes),)
        return self._classifier[0]

    def attach(self, module: AddonHost) -> None:
        self._name = f"informant{module.informants.index(self._classifier[0])}"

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
