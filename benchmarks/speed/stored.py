"""The memory that it takes to train on a data set."""

import resource
import subprocess
import sys

STEPS = (10_000, 100_000)


def stored_memory(steps):
    """The peak resident size of pretraining on Pong, which has read every frame by the time that it ends."""
    collect = f"collect --env ALE/Pong-v5 --steps {steps} --num_envs 2 --seed 0 --out pong"
    subprocess.run([sys.executable, "-m", "rl_lightning", *collect.split()], check=True)

    from rl_lightning import ATCModule, OfflineDataModule, Trainer

    data = OfflineDataModule("pong", replay_capacity=5000, replay_ratio=1, total_steps=200)
    Trainer(accelerator="cpu").fit(ATCModule(compiled=False), data)
    return {"megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}
