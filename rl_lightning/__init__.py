"""Deep reinforcement learning on PyTorch Lightning's own Trainer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rl_lightning.cli.sweeps.running import sweep
    from rl_lightning.core.contracts import DataNeeds
    from rl_lightning.core.policy import Policy
    from rl_lightning.datamodules.sampler import SamplerDataModule
    from rl_lightning.exporting.writing import export
    from rl_lightning.fitting.lightning import Trainer
    from rl_lightning.modules.actor_critic.ddpg import DDPGModule
    from rl_lightning.modules.actor_critic.sac import SACModule
    from rl_lightning.modules.actor_critic.td3 import TD3Module
    from rl_lightning.modules.addons.base import Addon
    from rl_lightning.modules.base import RLModule, load
    from rl_lightning.modules.model_based.dreamer import DreamerModule
    from rl_lightning.modules.model_based.muzero import MuZeroModule
    from rl_lightning.modules.model_based.world_model import WorldModelModule
    from rl_lightning.modules.policy_gradient.a2c import A2CModule
    from rl_lightning.modules.policy_gradient.ppo import PPOModule
    from rl_lightning.modules.q_learning.categorical_dqn import CategoricalDQNModule
    from rl_lightning.modules.q_learning.dqn import DQNModule
    from rl_lightning.modules.q_learning.r2d1 import R2D1Module
    from rl_lightning.results.runs import read_runs

__all__ = [
    "A2CModule",
    "Addon",
    "CategoricalDQNModule",
    "DDPGModule",
    "DQNModule",
    "DataNeeds",
    "DreamerModule",
    "MuZeroModule",
    "PPOModule",
    "Policy",
    "R2D1Module",
    "RLModule",
    "SACModule",
    "SamplerDataModule",
    "TD3Module",
    "Trainer",
    "WorldModelModule",
    "export",
    "load",
    "read_runs",
    "sweep",
]

# Imported on use, so that a worker process does not spend seconds loading Lightning.
_HOMES = {
    "A2CModule": "modules.policy_gradient.a2c",
    "Addon": "modules.addons.base",
    "CategoricalDQNModule": "modules.q_learning.categorical_dqn",
    "DDPGModule": "modules.actor_critic.ddpg",
    "DQNModule": "modules.q_learning.dqn",
    "DataNeeds": "core.contracts",
    "DreamerModule": "modules.model_based.dreamer",
    "MuZeroModule": "modules.model_based.muzero",
    "PPOModule": "modules.policy_gradient.ppo",
    "Policy": "core.policy",
    "R2D1Module": "modules.q_learning.r2d1",
    "RLModule": "modules.base",
    "SACModule": "modules.actor_critic.sac",
    "SamplerDataModule": "datamodules.sampler",
    "TD3Module": "modules.actor_critic.td3",
    "Trainer": "fitting.lightning",
    "WorldModelModule": "modules.model_based.world_model",
    "export": "exporting.writing",
    "load": "modules.base",
    "read_runs": "results.runs",
    "sweep": "cli.sweeps.running",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
