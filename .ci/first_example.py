"""Runs the README's first example as written. It must run compiled, learn CartPole, and resume."""

import platform
import re
import sys
from pathlib import Path
from unittest.mock import patch

import gymnasium
import torch
from pytorch_lightning import Callback, Trainer, seed_everything

import rl_lightning

ROOT = Path(__file__).resolve().parents[1]
EPISODES = 20


class Watch(Callback):
    def __init__(self) -> None:
        self.compiled: list[bool] = []

    def on_train_batch_end(self, trainer: Trainer, module: rl_lightning.RLModule, *_: object) -> None:
        self.module, updates = module, module.active_updates
        self.compiled.append(bool(updates) and all(update.is_compiled for update in updates))


def run_example() -> Watch:
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[0]
    watch, fit = Watch(), Trainer.fit

    def watched_fit(trainer: Trainer, *arguments: object) -> None:
        trainer.callbacks.append(watch)
        fit(trainer, *arguments)

    seed_everything(0)
    with patch.object(Trainer, "fit", watched_fit):
        exec(example, {})
    return watch


def play(module: rl_lightning.RLModule, env: gymnasium.Env, seed: int) -> float:
    (observation, _), total, is_over = env.reset(seed=seed), 0.0, False
    while not is_over:
        observation, reward, terminated, truncated, _ = env.step(module.predict(observation)[0])
        total, is_over = total + float(reward), terminated or truncated
    return total


def resumes(trained: rl_lightning.RLModule) -> bool:
    trained.trainer.save_checkpoint("example.ckpt")
    module = rl_lightning.PPOModule()
    data = rl_lightning.SamplerDataModule(total_steps=trained.env_steps + 1)
    Trainer().fit(module, data, ckpt_path="example.ckpt")
    return trained.updates < module.updates < 1.5 * trained.updates


def main() -> None:
    if ROOT / "rl_lightning" in Path(rl_lightning.__file__).resolve().parents:
        sys.exit("rl_lightning comes from the checkout, and not from the wheel.")
    watch, env = run_example(), gymnasium.make("CartPole-v1")
    score = sum(play(watch.module, env, seed) for seed in range(EPISODES)) / EPISODES
    print(
        f"Python {platform.python_version()}, torch {torch.__version__}: a return of {score:.0f}, "
        f"compiled in {sum(watch.compiled)} of {len(watch.compiled)} training steps"
    )
    if not all(watch.compiled[1:]):
        sys.exit("The example did not run compiled.")
    if score < env.spec.reward_threshold:
        sys.exit("The example did not learn CartPole.")
    if not resumes(watch.module):
        sys.exit("The example did not go on from its checkpoint.")


if __name__ == "__main__":
    main()
