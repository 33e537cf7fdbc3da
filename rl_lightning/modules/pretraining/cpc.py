"""Contrastive predictive coding (van den Oord et al. 2018, arXiv:1807.03748)."""

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_lightning.core.declarations import setting
from rl_lightning.modules.pretraining.base import REWARD_SETTINGS, PretrainingModule
from rl_lightning.nn import ActionEncoder, LSTMCore, ObservationEncoder, Spec, info_nce, masked_mean, symlog


class CPCModule(PretrainingModule):
    """An LSTM over latents, actions and rewards picks out future latents among those of the minibatch."""

    sequence_length: int = setting(8, "the steps that the LSTM reads.", until="set_up")
    horizon: int = setting(3, "it predicts from 1 to this many steps ahead.", until="constructed")
    memory_size: int = setting(64, "its size.", until="built")
    batch_size = setting(16, "sequences in a minibatch, per rank.")
    omits = REWARD_SETTINGS

    @property
    def n_step(self) -> int:  # type: ignore[override]
        return self.horizon

    def build_heads(self, spec: Spec, encoder: ObservationEncoder) -> None:
        self.action_encoder = ActionEncoder(spec.actions)
        self.core = LSTMCore(encoder.size + self.action_encoder.size + 1, self.memory_size)
        self.predictor = nn.Linear(self.memory_size, self.horizon * encoder.size)

    def contexts(self, steps: TensorDict, features: Tensor) -> Tensor:
        """The LSTM's output once it has read each of `[T, B]` latents, and the action that answered it."""
        actions, rewards = self.action_encoder(steps["action"], steps.shape), symlog(steps["previous_reward"])
        inputs = torch.cat([features, actions, rewards.unsqueeze(-1)], -1)
        return self.core(inputs, steps["first"], self.core.initial_state(steps.shape[1]))["hidden"]

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        length, leads = len(batch) - self.horizon, range(self.horizon)
        guesses = self.predictor(self.contexts(batch[:length], features[:length])).flatten(0, 1)
        futures = torch.stack([features[lead + 1 : lead + 1 + length].flatten(0, 1) for lead in leads])
        # A frame is real if the step before it is.
        is_real = torch.stack([batch["valid"][lead : lead + length].flatten() for lead in leads])
        logits = [
            guess @ future.T for guess, future in zip(guesses.chunk(self.horizon, -1), futures, strict=True)
        ]
        loss, is_right = info_nce(torch.stack(logits).float(), is_real)
        return {
            "contrast": masked_mean(loss, is_real),
            "train/accuracy": masked_mean(is_right.float(), is_real),
        }
