"""Deep reinforcement learning on PyTorch Lightning's own Trainer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rl_lightning.cli.sweeps.running import sweep
    from rl_lightning.core.contracts import DataNeeds
    from rl_lightning.core.policy import Policy
    from rl_lightning.datamodules.offline import OfflineDataModule
    from rl_lightning.datamodules.sampler import SamplerDataModule
    from rl_lightning.datasets.collecting import collect
    from rl_lightning.exporting.writing import export
    from rl_lightning.fitting.lightning import Trainer
    from rl_lightning.modules.actor_critic.bear import BEARModule
    from rl_lightning.modules.actor_critic.ddpg import DDPGModule
    from rl_lightning.modules.actor_critic.discrete_sac import DiscreteSACModule
    from rl_lightning.modules.actor_critic.sac import SACModule
    from rl_lightning.modules.actor_critic.td3 import TD3Module
    from rl_lightning.modules.addons.atc import ATC
    from rl_lightning.modules.addons.augmentation import Augmentation
    from rl_lightning.modules.addons.base import Addon
    from rl_lightning.modules.addons.reconstruction import Autoencoder, TwoViewVAE
    from rl_lightning.modules.base import RLModule, load
    from rl_lightning.modules.model_based.dreamer import DreamerModule
    from rl_lightning.modules.model_based.dynamics import DynamicsModule
    from rl_lightning.modules.model_based.muzero import MuZeroModule
    from rl_lightning.modules.model_based.world_model import WorldModelModule
    from rl_lightning.modules.policy_gradient.a2c import A2CModule
    from rl_lightning.modules.policy_gradient.ppo import PPOModule
    from rl_lightning.modules.pretraining.attentive_vae import AttentiveVAEModule
    from rl_lightning.modules.pretraining.base import PretrainingModule
    from rl_lightning.modules.pretraining.bigan import BiGANModule
    from rl_lightning.modules.pretraining.cpc import CPCModule
    from rl_lightning.modules.pretraining.inverse import InverseModelModule
    from rl_lightning.modules.pretraining.pixel_control import PixelControlModule
    from rl_lightning.modules.pretraining.temporal import ATCModule, ATSModule
    from rl_lightning.modules.pretraining.vae import VAEModule
    from rl_lightning.modules.q_learning.categorical_dqn import CategoricalDQNModule
    from rl_lightning.modules.q_learning.dqn import DQNModule
    from rl_lightning.modules.q_learning.r2d1 import R2D1Module
    from rl_lightning.networks.latents import LatentEncoder
    from rl_lightning.results.runs import read_runs

__all__ = [
    "ATC",
    "A2CModule",
    "ATCModule",
    "ATSModule",
    "Addon",
    "AttentiveVAEModule",
    "Augmentation",
    "Autoencoder",
    "BEARModule",
    "BiGANModule",
    "CPCModule",
    "CategoricalDQNModule",
    "DDPGModule",
    "DQNModule",
    "DataNeeds",
    "DiscreteSACModule",
    "DreamerModule",
    "DynamicsModule",
    "InverseModelModule",
    "LatentEncoder",
    "MuZeroModule",
    "OfflineDataModule",
    "PPOModule",
    "PixelControlModule",
    "Policy",
    "PretrainingModule",
    "R2D1Module",
    "RLModule",
    "SACModule",
    "SamplerDataModule",
    "TD3Module",
    "Trainer",
    "TwoViewVAE",
    "VAEModule",
    "WorldModelModule",
    "collect",
    "export",
    "load",
    "read_runs",
    "sweep",
]

# Imported on use, so that a worker process does not spend seconds loading Lightning.
_HOMES = {
    "A2CModule": "modules.policy_gradient.a2c",
    "ATC": "modules.addons.atc",
    "ATCModule": "modules.pretraining.temporal",
    "ATSModule": "modules.pretraining.temporal",
    "Addon": "modules.addons.base",
    "AttentiveVAEModule": "modules.pretraining.attentive_vae",
    "Augmentation": "modules.addons.augmentation",
    "Autoencoder": "modules.addons.reconstruction",
    "BEARModule": "modules.actor_critic.bear",
    "BiGANModule": "modules.pretraining.bigan",
    "CPCModule": "modules.pretraining.cpc",
    "CategoricalDQNModule": "modules.q_learning.categorical_dqn",
    "DDPGModule": "modules.actor_critic.ddpg",
    "DQNModule": "modules.q_learning.dqn",
    "DataNeeds": "core.contracts",
    "DiscreteSACModule": "modules.actor_critic.discrete_sac",
    "DreamerModule": "modules.model_based.dreamer",
    "DynamicsModule": "modules.model_based.dynamics",
    "InverseModelModule": "modules.pretraining.inverse",
    "LatentEncoder": "networks.latents",
    "MuZeroModule": "modules.model_based.muzero",
    "OfflineDataModule": "datamodules.offline",
    "PPOModule": "modules.policy_gradient.ppo",
    "PixelControlModule": "modules.pretraining.pixel_control",
    "Policy": "core.policy",
    "PretrainingModule": "modules.pretraining.base",
    "R2D1Module": "modules.q_learning.r2d1",
    "RLModule": "modules.base",
    "SACModule": "modules.actor_critic.sac",
    "SamplerDataModule": "datamodules.sampler",
    "TD3Module": "modules.actor_critic.td3",
    "Trainer": "fitting.lightning",
    "TwoViewVAE": "modules.addons.reconstruction",
    "VAEModule": "modules.pretraining.vae",
    "WorldModelModule": "modules.model_based.world_model",
    "collect": "datasets.collecting",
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
