"""`rl-lightning play`."""

import contextlib
from argparse import Namespace
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from rl_lightning.callbacks import mp4
from rl_lightning.core.seeding import Stream
from rl_lightning.envs.ids import load_id
from rl_lightning.envs.maker import EnvMaker, maker_of_task
from rl_lightning.experiments.window import WindowClosedError, window
from rl_lightning.samplers.episode_runner import EpisodeRunner, Outcome, Seeds, Viewer

_MOST_ENVS = 10


def play(module: Any, options: Namespace) -> None:
    if options.skill is not None:
        if not hasattr(module, "choose_skill"):
            raise ValueError(f"{type(module).__name__} has no skills. Leave out --skill.")
        module.choose_skill(options.skill)
    maker = _choose_env(module.task, options.env, options.env_kwargs)
    draws = bool(options.video or options.window)
    episodes = options.episodes or (1 if draws else 10)
    seeds = Seeds(module.evaluation_seed if options.seed is None else options.seed, Stream.TEST, episodes)
    runner = EpisodeRunner(
        maker.drawing() if draws else maker, module.spec, 1 if draws else min(episodes, _MOST_ENVS)
    )
    with contextlib.closing(runner), contextlib.ExitStack() as stack:
        own_fps = runner.try_camera() if draws else 0
        viewers: list[Viewer] = []
        if options.video:
            viewers.append(
                stack.enter_context(mp4.filming(Path(options.video).expanduser(), options.fps or own_fps))
            )
        if options.window:
            viewers.append(stack.enter_context(window(options.checkpoint, options.fps or own_fps)))
        with contextlib.suppress(WindowClosedError):
            _report(runner.play(module, seeds, options.max_episode_steps, not options.stochastic, viewers))
    if options.video:
        print(f"Wrote {options.video}")


def _choose_env(task: dict[str, Any] | None, env: str | None, kwargs: dict[str, Any]) -> EnvMaker:
    if env is not None and env != (task or {}).get("env"):
        return EnvMaker(env, kwargs)
    if task is None:
        raise ValueError("A checkpoint cannot name this run's env. Pass it, as in --env my_file.MyEnv.")
    if env is not None:
        load_id(env)  # The user has named its module, which the checkpoint alone may not import.
    return maker_of_task(task, kwargs)


def _report(outcomes: list[Outcome]) -> None:
    for number, (score, length, is_capped, *_) in enumerate(outcomes, 1):
        print(f"episode {number}: return {score:.6g}, length {length}{' (cut short)' * is_capped}")
    if len(scores := [outcome.score for outcome in outcomes]) > 1:
        print(f"mean return {fmean(scores):.6g}, standard deviation {pstdev(scores):.3g}")
