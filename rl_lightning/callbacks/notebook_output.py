"""Output in a notebook's cell that is replaced, not added to."""

import sys
import uuid
from pathlib import Path


def is_in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


class CellOutput:
    """Outside a notebook, it shows nothing."""

    def __init__(self) -> None:
        self._name: str | None = None

    def show(self, item: object) -> None:
        if is_in_notebook():
            from IPython.display import display

            is_shown, self._name = self._name is not None, self._name or uuid.uuid4().hex
            display(item, display_id=self._name, update=is_shown)

    def show_video(self, path: Path) -> None:
        if is_in_notebook():
            from IPython.display import Video

            attributes = "controls loop autoplay muted"
            self.show(Video(path.read_bytes(), embed=True, mimetype="video/mp4", html_attributes=attributes))
