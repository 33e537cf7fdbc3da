"""An inverse model (Pathak et al. 2017, arXiv:1705.05363), whose features keep what the agent controls."""

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core.declarations import setting
from rl_lightning.modules.pretraining.base import REWARD_SETTINGS, PretrainingModule
from rl_lightning.nn import ActionHead, ObservationEncoder, Spec, masked_mean, normed_mlp


class InverseModelModule(PretrainingModule):
    """Predicts the actions between two frames."""

    delta: int = setting(1, "the steps between the frames.", until="constructed")
    ent_coef: float = setting(
        0.01,
        "the weight of its guesses' entropy, which keeps it from being sure of what frames do not show.",
        low=0,
    )
    omits = REWARD_SETTINGS

    @property
    def sequence_length(self) -> int:  # type: ignore[override]
        return self.delta

    def build_heads(self, spec: Spec, encoder: ObservationEncoder) -> None:
        self.head = ActionHead(spec.actions)
        self.mlp = normed_mlp(2 * encoder.size, self.sizes, self.delta * self.head.size)

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        steps, layout = batch[:-1], self.head.layout
        outputs = self.mlp(torch.cat([features[0], features[-1] - features[0]], -1))
        outputs = outputs.unflatten(1, (len(steps), -1)).transpose(0, 1)
        distribution = self.head(outputs, torch.ones_like(steps["action_mask"]))
        terms = {
            "inverse": -masked_mean(distribution.log_prob(steps["action"]), steps["valid"]),
            "entropy": -self.ent_coef * masked_mean(distribution.entropy(), steps["valid"]),
        }
        pairs = zip(
            layout.leaves, layout.unnest(distribution.mode()), layout.unnest(steps["action"]), strict=True
        )
        if hits := [
            (guess == taken).reshape(*steps.shape, -1) for leaf, guess, taken in pairs if not leaf.is_box
        ]:
            terms["train/accuracy"] = masked_mean(torch.cat(hits, -1).float().mean(-1), steps["valid"])
        return terms
