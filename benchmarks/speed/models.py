"""The model-based agents: MuZero's search, and Dreamer's update."""

import time

import numpy as np

from benchmarks.speed.scaling import measure

_SIMULATIONS = 16


def search(envs, compiled):
    """Simulations a second of the default MuZero on CartPole, on one thread, with the envs' steps."""
    import torch

    from rl_lightning import MuZeroModule
    from rl_lightning.envs.maker import EnvMaker
    from rl_lightning.samplers.base import SamplerConfig
    from rl_lightning.samplers.serial import SerialSampler

    torch.set_num_threads(1)
    maker, module = EnvMaker("CartPole-v1", None), MuZeroModule(simulations=_SIMULATIONS, compiled=compiled)
    module.build(maker.probe(envs).spec)
    sampler = SerialSampler(SamplerConfig(maker, envs, 16, seed=0, compiled=compiled, for_replay=True))
    sampler.start(module.policy)
    started, steps = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < 3:
        sampler.request()
        steps += int(np.count_nonzero(sampler.receive()[0]["valid",]))
    return {"rate": _SIMULATIONS * steps / seconds, "updates": 0}


def dreamer(preset, compiled):
    """Updates a second at the start of a preset's whole run, since its length decides on compiling."""
    from pytorch_lightning import Callback

    from rl_lightning import DreamerModule, SamplerDataModule
    from rl_lightning.core import configs
    from rl_lightning.experiments import presets

    config = configs.read(presets.find(preset))
    module = DreamerModule(**config["model"]["init_args"], compiled=compiled)
    data = SamplerDataModule(**config["data"] | {"warmup_steps": 200, "steps_per_epoch": 200})

    class Stop(Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.should_stop = module.env_steps >= 1000

    result = measure(module, data, 400, Stop(), logger=False, enable_checkpointing=False)
    return {"rate": result["rate"] * result["updates"], "updates": result["updates"]}
