"""Contrastive predictive coding (van den Oord et al. 2018, arXiv:1807.03748)."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_lightning.core import checks
from rl_lightning.core.checks import Count
from rl_lightning.core.settings import BUILT, SET_UP
from rl_lightning.core.specs import Spec
from rl_lightning.modules.pretraining.base import PretrainingModule
from rl_lightning.nn.functional.losses import info_nce
from rl_lightning.nn.functional.masked import masked_mean
from rl_lightning.nn.functional.values import symlog
from rl_lightning.nn.heads import ActionEncoder
from rl_lightning.nn.observations import ObservationEncoder
from rl_lightning.nn.recurrent import LSTMCore


class CPCModule(PretrainingModule):
    """An LSTM over latents, actions and rewards picks out future latents among those of the minibatch.

    It takes the arguments of `PretrainingModule` too.

    Args:
        batch_size: sequences in a minibatch, per rank.
        sequence_length: the steps that the LSTM reads.
        horizon: it predicts from 1 to this many steps ahead.
        memory_size: its size.
    """

    def __init__(
        self,
        *,
        batch_size: Count = 16,
        sequence_length: Count = 8,
        horizon: Count = 3,
        memory_size: Count = 64,
        **settings: Any,
    ) -> None:
        super().__init__(batch_size=batch_size, **settings)
        self.sequence_length = self.changeable("sequence_length", sequence_length, checks.count, until=SET_UP)
        self.n_step = checks.count("horizon", horizon)
        self.memory_size = self.changeable("memory_size", memory_size, checks.count, until=BUILT)

    def build_heads(self, spec: Spec, encoder: ObservationEncoder) -> None:
        self.action_encoder = ActionEncoder(spec.actions)
        self.core = LSTMCore(encoder.size + self.action_encoder.size + 1, self.memory_size)
        self.predictor = nn.Linear(self.memory_size, self.n_step * encoder.size)

    def contexts(self, steps: TensorDict, features: Tensor) -> Tensor:
        """The LSTM's output once it has read each of `[T, B]` latents, and the action that answered it."""
        actions, rewards = self.action_encoder(steps["action"], steps.shape), symlog(steps["previous_reward"])
        inputs = torch.cat([features, actions, rewards.unsqueeze(-1)], -1)
        return self.core(inputs, steps["first"], self.core.initial_state(steps.shape[1]))["hidden"]

    def losses(self, batch: TensorDict, features: Tensor) -> dict[str, Tensor]:
        length, leads = len(batch) - self.n_step, range(self.n_step)
        guesses = self.predictor(self.contexts(batch[:length], features[:length])).flatten(0, 1)
        futures = torch.stack([features[lead + 1 : lead + 1 + length].flatten(0, 1) for lead in leads])
        # A frame is real if the step before it is.
        is_real = torch.stack([batch["valid"][lead : lead + length].flatten() for lead in leads])
        logits = [
            guess @ future.T for guess, future in zip(guesses.chunk(self.n_step, -1), futures, strict=True)
        ]
        loss, is_right = info_nce(torch.stack(logits).float(), is_real)
        return {
            "contrast": masked_mean(loss, is_real),
            "train/accuracy": masked_mean(is_right.float(), is_real),
        }
