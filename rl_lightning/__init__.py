"""Deep reinforcement learning on PyTorch Lightning's own Trainer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rl_lightning.core.contracts import DataNeeds, ReplayNeeds, SequenceShape, TaskShape
    from rl_lightning.core.declarations import setting
    from rl_lightning.core.policy import Policy
    from rl_lightning.datamodules.multi_task import MultiTaskDataModule
    from rl_lightning.datamodules.offline import OfflineDataModule
    from rl_lightning.datamodules.sampler import SamplerDataModule
    from rl_lightning.envs.macro_steps import MacroSteps
    from rl_lightning.experiments.collecting import collect
    from rl_lightning.experiments.exporting.writing import export
    from rl_lightning.experiments.results.runs import read_runs
    from rl_lightning.experiments.sweeps.running import sweep
    from rl_lightning.modules.addons.atc import ATC
    from rl_lightning.modules.addons.augmentation import Augmentation
    from rl_lightning.modules.addons.duration import DurationDiscount
    from rl_lightning.modules.addons.reconstruction import Autoencoder, TwoViewVAE
    from rl_lightning.modules.addons.rnd import RND
    from rl_lightning.modules.addons.state_inference import StateInference
    from rl_lightning.modules.bear.module import BEARModule
    from rl_lightning.modules.dqn.categorical import CategoricalDQNModule
    from rl_lightning.modules.dqn.module import DQNModule
    from rl_lightning.modules.dqn.r2d1 import R2D1Module
    from rl_lightning.modules.dreamer.module import DreamerModule
    from rl_lightning.modules.muzero.module import MuZeroModule
    from rl_lightning.modules.option_critic.module import OptionCriticModule
    from rl_lightning.modules.pearl.module import PEARLModule
    from rl_lightning.modules.player_observer.module import PlayerObserverModule
    from rl_lightning.modules.ppo.a2c import A2CModule
    from rl_lightning.modules.ppo.constrained import ConstrainedPPOModule
    from rl_lightning.modules.ppo.module import PPOModule
    from rl_lightning.modules.preqn.module import PreQNModule
    from rl_lightning.modules.pretraining.atc import ATCModule, ATSModule
    from rl_lightning.modules.pretraining.attentive_vae import AttentiveVAEModule
    from rl_lightning.modules.pretraining.base import PretrainingModule
    from rl_lightning.modules.pretraining.bigan import BiGANModule
    from rl_lightning.modules.pretraining.cpc import CPCModule
    from rl_lightning.modules.pretraining.dynamics import DynamicsModule
    from rl_lightning.modules.pretraining.inverse import InverseModelModule
    from rl_lightning.modules.pretraining.pixel_control import PixelControlModule
    from rl_lightning.modules.pretraining.vae import VAEModule
    from rl_lightning.modules.sac.discrete import DiscreteSACModule
    from rl_lightning.modules.sac.module import SACModule
    from rl_lightning.modules.sac.sac_v import SACVModule, VIRELModule
    from rl_lightning.modules.skills.diayn import DIAYNModule
    from rl_lightning.modules.skills.smm import SMMModule
    from rl_lightning.modules.td3.module import DDPGModule, TD3Module
    from rl_lightning.modules.world_model.module import WorldModelModule
    from rl_lightning.nn.latents import LatentEncoder
    from rl_lightning.samplers.custom import Sampler
    from rl_lightning.training.actor_critic_module import ActorCriticModule
    from rl_lightning.training.addon import Addon, AddonHost
    from rl_lightning.training.lightning_package import Trainer
    from rl_lightning.training.module import RLModule, load
    from rl_lightning.training.replay_module import ReplayModule
    from rl_lightning.training.rollout_module import RolloutModule

__all__ = [
    "ATC",
    "RND",
    "A2CModule",
    "ATCModule",
    "ATSModule",
    "ActorCriticModule",
    "Addon",
    "AddonHost",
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
    "ReplayModule",
    "ReplayNeeds",
    "RolloutModule",
    "SACModule",
    "SACVModule",
    "SMMModule",
    "Sampler",
    "SamplerDataModule",
    "SequenceShape",
    "StateInference",
    "TD3Module",
    "TaskShape",
    "Trainer",
    "TwoViewVAE",
    "VAEModule",
    "VIRELModule",
    "WorldModelModule",
    "collect",
    "export",
    "load",
    "read_runs",
    "setting",
    "sweep",
]

# Imported on use, so that a worker process does not spend seconds loading Lightning.
_HOMES = {
    "A2CModule": "modules.ppo.a2c",
    "ATC": "modules.addons.atc",
    "ATCModule": "modules.pretraining.atc",
    "ATSModule": "modules.pretraining.atc",
    "ActorCriticModule": "training.actor_critic_module",
    "Addon": "training.addon",
    "AddonHost": "training.addon",
    "AttentiveVAEModule": "modules.pretraining.attentive_vae",
    "Augmentation": "modules.addons.augmentation",
    "Autoencoder": "modules.addons.reconstruction",
    "BEARModule": "modules.bear.module",
    "BiGANModule": "modules.pretraining.bigan",
    "CPCModule": "modules.pretraining.cpc",
    "CategoricalDQNModule": "modules.dqn.categorical",
    "ConstrainedPPOModule": "modules.ppo.constrained",
    "DDPGModule": "modules.td3.module",
    "DIAYNModule": "modules.skills.diayn",
    "DQNModule": "modules.dqn.module",
    "DataNeeds": "core.contracts",
    "DiscreteSACModule": "modules.sac.discrete",
    "DreamerModule": "modules.dreamer.module",
    "DurationDiscount": "modules.addons.duration",
    "DynamicsModule": "modules.pretraining.dynamics",
    "InverseModelModule": "modules.pretraining.inverse",
    "LatentEncoder": "nn.latents",
    "MacroSteps": "envs.macro_steps",
    "MuZeroModule": "modules.muzero.module",
    "MultiTaskDataModule": "datamodules.multi_task",
    "OfflineDataModule": "datamodules.offline",
    "OptionCriticModule": "modules.option_critic.module",
    "PEARLModule": "modules.pearl.module",
    "PPOModule": "modules.ppo.module",
    "PixelControlModule": "modules.pretraining.pixel_control",
    "PlayerObserverModule": "modules.player_observer.module",
    "Policy": "core.policy",
    "PreQNModule": "modules.preqn.module",
    "PretrainingModule": "modules.pretraining.base",
    "R2D1Module": "modules.dqn.r2d1",
    "RLModule": "training.module",
    "RND": "modules.addons.rnd",
    "ReplayModule": "training.replay_module",
    "ReplayNeeds": "core.contracts",
    "RolloutModule": "training.rollout_module",
    "SACModule": "modules.sac.module",
    "SACVModule": "modules.sac.sac_v",
    "SMMModule": "modules.skills.smm",
    "Sampler": "samplers.custom",
    "SamplerDataModule": "datamodules.sampler",
    "SequenceShape": "core.contracts",
    "StateInference": "modules.addons.state_inference",
    "TD3Module": "modules.td3.module",
    "TaskShape": "core.contracts",
    "Trainer": "training.lightning_package",
    "TwoViewVAE": "modules.addons.reconstruction",
    "VAEModule": "modules.pretraining.vae",
    "VIRELModule": "modules.sac.sac_v",
    "WorldModelModule": "modules.world_model.module",
    "collect": "experiments.collecting",
    "export": "experiments.exporting.writing",
    "load": "training.module",
    "read_runs": "experiments.results.runs",
    "setting": "core.declarations",
    "sweep": "experiments.sweeps.running",
}


def __getattr__(name: str) -> Any:
    if name in ("callbacks", "nn", "testing"):
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
