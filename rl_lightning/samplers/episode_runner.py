"""Envs in which a policy plays whole episodes, apart from training."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from rl_lightning.core.contracts import Learner
from rl_lightning.core.devices import CPU
from rl_lightning.core.seeding import Stream, derive_seed, seeded_globals
from rl_lightning.core.specs import Spec
from rl_lightning.core.threads import one_thread
from rl_lightning.envs.calls import EnvCall
from rl_lightning.envs.group import EnvGroup
from rl_lightning.envs.making import EnvMaker
from rl_lightning.envs.opening import open_envs
from rl_lightning.envs.running_statistics import refuse_running_statistics
from rl_lightning.samplers.episodes import Outcome, play_episodes
from rl_lightning.samplers.guardian import guarding_envs
from rl_lightning.samplers.pulse import show_progress
from rl_lightning.samplers.watchdog import abandoning_hung_envs
from rl_lightning.samplers.weights import acting_copy

Viewer = Callable[[np.ndarray], None]


class Seeds(NamedTuple):
    base: int
    stream: Stream
    episodes: int


class EpisodeRunner:
    """
    Args:
        spec: what the policy was built for.
        calls: each is made on the envs once training is past its env step.
        device: the learner's. The policy plays on the CPU, but an env may draw there.
    """

    def __init__(
        self,
        maker: EnvMaker,
        spec: Spec,
        size: int,
        calls: Sequence[tuple[int, EnvCall]] = (),
        device: torch.device = CPU,
    ) -> None:
        maker.check()
        self._maker = maker
        self._spec = spec
        self._size = size
        self._device = device
        self._calls = sorted(calls, key=lambda pair: pair[0])
        self._envs: EnvGroup | None = None

    def open(self) -> EnvGroup:
        if self._envs is None:
            with _apart(0, self._device):
                self._envs = open_envs(self._maker, self._size, on_progress=show_progress)
            refuse_running_statistics(self._envs.running_statistics())
            if not self._envs.spec.fits(self._spec):
                raise ValueError(
                    f"The evaluation env has {self._envs.spec}, but the module has {self._spec}."
                )
        return self._envs

    def try_camera(self) -> float:
        """Refuses an env that draws nothing. Returns its frames a second."""
        with _apart(0, self._device):
            envs = self.open()
            envs.reset([0] * envs.size)
            camera = envs.camera()
            camera.picture()
        return camera.fps

    def play(
        self,
        learner: Learner,
        seeds: Seeds,
        cap: int | None,
        deterministic: bool,
        viewers: Sequence[Viewer] = (),
    ) -> list[Outcome]:
        """`viewers` are shown a picture of the first env before every step."""
        each = [derive_seed(seeds.base, seeds.stream, episode) for episode in range(seeds.episodes)]
        envs = self.open()
        camera = envs.camera() if viewers else None

        def watch() -> None:
            if camera is not None:
                picture = camera.picture()
                for viewer in viewers:
                    viewer(picture)

        with _apart(derive_seed(seeds.base, seeds.stream), self._device):
            # Playing at a call's very step still belongs to the task before it.
            while self._calls and self._calls[0][0] < learner.env_steps:
                envs.reset([each[0]] * envs.size)
                show_progress()
                envs.call(self._calls.pop(0)[1])
            return play_episodes(acting_copy(learner.playing_policy()), envs, each, cap, deterministic, watch)

    def close(self) -> None:
        envs, self._envs = self._envs, None
        if envs is not None:
            with abandoning_hung_envs():
                envs.close()


@contextlib.contextmanager
def _apart(seed: int, device: torch.device) -> Iterator[None]:
    """An env that draws from a global generator must not shift the draws of training, and a score must not
    depend on the number of threads, as rounding does."""
    with torch.inference_mode(False), one_thread(), seeded_globals(seed, device), guarding_envs():
        yield
