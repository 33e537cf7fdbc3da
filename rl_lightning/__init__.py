"""Deep reinforcement learning on PyTorch Lightning's own Trainer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rl_lightning.cli.sweeps.running import sweep
    from rl_lightning.core.contracts import DataNeeds
    from rl_lightning.core.policy import Policy
    from rl_lightning.datamodules.multi_task import MultiTaskDataModule
    from rl_lightning.datamodules.offline import OfflineDataModule
    from rl_lightning.datamodules.sampler import SamplerDataModule
    from rl_lightning.datasets.collecting import collect
    from rl_lightning.envs.macro_steps import MacroSteps
    from rl_lightning.exporting.writing import export
    from rl_lightning.fitting.lightning import Trainer
    from rl_lightning.modules.actor_critic.bear import BEARModule
    from rl_lightning.modules.actor_critic.ddpg import DDPGModule
    from rl_lightning.modules.actor_critic.discrete_sac import DiscreteSACModule
    from rl_lightning.modules.actor_critic.preqn import PreQNModule
    from rl_lightning.modules.actor_critic.sac import SACModule
    from rl_lightning.modules.actor_critic.sac_v import SACVModule, VIRELModule
    from rl_lightning.modules.actor_critic.td3 import TD3Module
    from rl_lightning.modules.addons.atc import ATC
    from rl_lightning.modules.addons.augmentation import Augmentation
    from rl_lightning.modules.addons.base import Addon
    from rl_lightning.modules.addons.duration import DurationDiscount
    from rl_lightning.modules.addons.reconstruction import Autoencoder, TwoViewVAE
    from rl_lightning.modules.addons.rnd import RND
    from rl_lightning.modules.addons.state_inference import StateInference
    from rl_lightning.modules.base import RLModule, load
    from rl_lightning.modules.model_based.dreamer import DreamerModule
    from rl_lightning.modules.model_based.dynamics import DynamicsModule
    from rl_lightning.modules.model_based.muzero import MuZeroModule
    from rl_lightning.modules.model_based.world_model import WorldModelModule
    from rl_lightning.modules.policy_gradient.a2c import A2CModule
    from rl_lightning.modules.policy_gradient.constrained import ConstrainedPPOModule
    from rl_lightning.modules.policy_gradient.option_critic import OptionCriticModule
    from rl_lightning.modules.policy_gradient.player_observer import PlayerObserverModule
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
    from rl_lightning.modules.skills.diayn import DIAYNModule
    from rl_lightning.modules.skills.pearl import PEARLModule
    from rl_lightning.modules.skills.smm import SMMModule
    from rl_lightning.networks.latents import LatentEncoder
    from rl_lightning.results.runs import read_runs

__all__ = [
    "ATC",
    "RND",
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
    "ConstrainedPPOModule",
    "DDPGModule",
    "DIAYNModule",
    "DQNModule",
    "DataNeeds",
    "DiscreteSACModule",
    "DreamerModule",
    "DurationDiscount",
    "DynamicsModule",
    "InverseModelModule",
    "LatentEncoder",
    "MacroSteps",
    "MuZeroModule",
    "MultiTaskDataModule",
    "OfflineDataModule",
    "OptionCriticModule",
    "PEARLModule",
    "PPOModule",
    "PixelControlModule",
    "PlayerObserverModule",
    "Policy",
    "PreQNModule",
    "PretrainingModule",
    "R2D1Module",
    "RLModule",
    "SACModule",
    "SACVModule",
    "SMMModule",
    "SamplerDataModule",
    "StateInference",
    "TD3Module",
    "Trainer",
    "TwoViewVAE",
    "VAEModule",
    "VIRELModule",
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
    "ConstrainedPPOModule": "modules.policy_gradient.constrained",
    "DDPGModule": "modules.actor_critic.ddpg",
    "DIAYNModule": "modules.skills.diayn",
    "DQNModule": "modules.q_learning.dqn",
    "DataNeeds": "core.contracts",
    "DiscreteSACModule": "modules.actor_critic.discrete_sac",
    "DreamerModule": "modules.model_based.dreamer",
    "DurationDiscount": "modules.addons.duration",
    "DynamicsModule": "modules.model_based.dynamics",
    "InverseModelModule": "modules.pretraining.inverse",
    "LatentEncoder": "networks.latents",
    "MacroSteps": "envs.macro_steps",
    "MuZeroModule": "modules.model_based.muzero",
    "MultiTaskDataModule": "datamodules.multi_task",
    "OfflineDataModule": "datamodules.offline",
    "OptionCriticModule": "modules.policy_gradient.option_critic",
    "PEARLModule": "modules.skills.pearl",
    "PPOModule": "modules.policy_gradient.ppo",
    "PixelControlModule": "modules.pretraining.pixel_control",
    "PlayerObserverModule": "modules.policy_gradient.player_observer",
    "Policy": "core.policy",
    "PreQNModule": "modules.actor_critic.preqn",
    "PretrainingModule": "modules.pretraining.base",
    "R2D1Module": "modules.q_learning.r2d1",
    "RLModule": "modules.base",
    "RND": "modules.addons.rnd",
    "SACModule": "modules.actor_critic.sac",
    "SACVModule": "modules.actor_critic.sac_v",
    "SMMModule": "modules.skills.smm",
    "SamplerDataModule": "datamodules.sampler",
    "StateInference": "modules.addons.state_inference",
    "TD3Module": "modules.actor_critic.td3",
    "Trainer": "fitting.lightning",
    "TwoViewVAE": "modules.addons.reconstruction",
    "VAEModule": "modules.pretraining.vae",
    "VIRELModule": "modules.actor_critic.sac_v",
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
