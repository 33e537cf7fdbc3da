"""Made-up run folders."""

from pathlib import Path

from rl_lightning.core import configs
from rl_lightning.experiments.results import records


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text if isinstance(text, bytes) else text.encode())


def make_run(folder, returns, state="finished", seed=0, env="Toy-v1", error=None, **settings):
    lines = (f"{100 * step},{value}\n" for step, value in enumerate(returns, 1))
    write(f"{folder}/progress.csv", "env_steps,eval/return\n" + "".join(lines))
    model = {"class_path": "rl_lightning.PPOModule", "init_args": {"gamma": 0.99} | settings}
    write(
        f"{folder}/config.yaml", configs.dump({"seed_everything": seed, "model": model, "data": {"env": env}})
    )
    records.write_status(Path(folder), state, error=error)
