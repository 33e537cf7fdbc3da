"""PPO's learning rate that follows the KL divergence."""

from types import SimpleNamespace

import pytest
import torch

from rl_lightning import PPOModule
from tests.support.helpers import MemoryLogger, fit, small_data, small_ppo


@pytest.mark.parametrize(
    ("rate", "kl", "expected"),
    [
        (3e-4, 0.021, 2e-4),
        (3e-4, 0.019, 3e-4),
        (3e-4, 0.006, 3e-4),
        (3e-4, 0.004, 4.5e-4),
        (1.2e-5, 1.0, 1e-5),
        (8e-3, 0.0, 1e-2),
        (1e-6, 1.0, 1e-6),
        (0.0, 0.0, 0.0),
    ],
)
def test_the_rule(rate, kl, expected):
    groups = [{"params": [torch.zeros(1)], "lr": scale * rate} for scale in (1, 3)]
    update = SimpleNamespace(optimizer=torch.optim.SGD(groups))
    PPOModule(desired_kl=0.01).before_step(update, {"approx_kl": kl, "value": 9.0})
    assert [group["lr"] for group in update.optimizer.param_groups] == pytest.approx([expected, 3 * expected])


@pytest.mark.parametrize("compiled", [False, True])
def test_the_policy_moves_about_as_far_as_is_desired_from_any_first_rate(compiled):
    def distance(**settings):
        module = small_ppo(n_epochs=5, batch_size=64, compiled=compiled, hidden_sizes=[32], **settings)
        data = small_data("rl_lightning/TensorPendulum-v0", num_envs=16, total_steps=2560)
        fit(module, data, logger=(log := MemoryLogger()))
        return log.series("loss/approx_kl")[2560]

    assert distance(learning_rate=1e-5) < 1e-5
    assert 1e-3 / 3 < distance(learning_rate=1e-5, desired_kl=1e-3) < 3e-3


def test_it_does_not_go_with_a_schedule():
    with pytest.raises(ValueError, match="desired_kl sets the learning rate"):
        PPOModule(desired_kl=0.01, learning_rate="linear:1e-3:0")
