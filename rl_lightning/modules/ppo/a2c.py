"""Synchronous advantage actor-critic (Mnih et al. 2016, arXiv:1602.01783)."""

from tensordict import TensorDict
from torch import Tensor

from rl_lightning.core.contracts import DataNeeds
from rl_lightning.core.declarations import setting
from rl_lightning.modules.ppo.policy_gradient import PolicyGradientModule
from rl_lightning.nn import masked_mean


class A2CModule(PolicyGradientModule):
    """A2C: one plain policy-gradient step on each whole rollout."""

    learning_rate = 7e-4
    optimizer = setting("RMSprop")
    gae_lambda = 1.0
    normalize_advantage = False
    n_epochs = 1
    batch_size = None
    omits = ("n_epochs", "batch_size")

    def data_needs(self) -> DataNeeds:
        # Gradients reach back only to the start of a rollout, so memory needs longer ones.
        return DataNeeds("CartPole-v1", 8, 16 if self.has_memory else 5, total_steps=200_000)

    def policy_losses(self, batch: TensorDict, log_prob: Tensor, advantage: Tensor) -> dict[str, Tensor]:
        if self.active_updates and self.source.plan.is_async:
            # Older weights acted. A truncated importance weight makes up for that (Espeholt et al. 2018).
            advantage = advantage * (log_prob.detach() - batch["log_prob"]).clamp(max=0).exp()
        return {"policy": masked_mean(-log_prob * advantage, batch["valid"])}
