"""Shows pictures at the env's own pace. It works for any env that draws, with or without a "human" mode."""

import contextlib
import os
from collections.abc import Callable, Iterator

import numpy as np

from rl_lightning.core.extras import require


class WindowClosedError(Exception):
    """The user has seen enough."""


@contextlib.contextmanager
def window(title: str, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    pygame = require("pygame", "video", "A window")
    with contextlib.suppress(pygame.error):
        pygame.display.init()
    # With no display, SDL quietly falls back on a driver that shows nothing.
    driver = pygame.display.get_driver() if pygame.display.get_init() else None
    if driver in (None, "dummy", "offscreen") and driver != os.environ.get("SDL_VIDEODRIVER", ""):
        raise RuntimeError("There is no display for a window. Write a film with --video FILE.mp4 instead.")
    clock = pygame.time.Clock()

    def show(picture: np.ndarray) -> None:
        size = picture.shape[1], picture.shape[0]
        screen = pygame.display.get_surface()
        if screen is None or screen.get_size() != size:
            screen = pygame.display.set_mode(size)
            pygame.display.set_caption(title)
        screen.blit(pygame.image.frombuffer(picture.tobytes(), size, "RGB"), (0, 0))
        pygame.display.flip()
        for event in pygame.event.get():
            if event.type == pygame.QUIT or (event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE):
                raise WindowClosedError
        clock.tick(fps)

    try:
        yield show
    finally:
        pygame.display.quit()
