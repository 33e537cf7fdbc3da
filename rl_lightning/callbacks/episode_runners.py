"""Where a callback's episodes are played."""

from typing import Any

from rl_lightning.callbacks.transfer import Transfer
from rl_lightning.envs.maker import EnvLike, EnvMaker
from rl_lightning.samplers.episode_runner import EpisodeRunner
from rl_lightning.training.lightning.flags import callbacks_of
from rl_lightning.training.lightning.package import pl


def episode_runner_for(
    trainer: pl.Trainer,
    module: Any,
    env: EnvLike | None,
    env_kwargs: dict[str, Any] | None,
    size: int,
    draws: bool = False,
) -> EpisodeRunner:
    """With no `env` it follows the training env: `env_kwargs` are laid over its own, and transfers apply."""
    training = module.source.maker
    if env is None:
        maker = training.changed(env_kwargs)
        maker.tasks = training.tasks and training.tasks.for_evaluation()
    else:
        maker = EnvMaker(env, env_kwargs)
    transfers = [each for each in callbacks_of(trainer) if isinstance(each, Transfer) and each.evaluation]
    calls = [(each.step, each.call) for each in transfers if env is None]
    return EpisodeRunner(
        maker.drawing() if draws else maker, module.spec, size, calls, trainer.strategy.root_device
    )
