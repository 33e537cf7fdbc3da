"""`run.json`, by which a run knows its own checkpoints wherever they lie."""

import dataclasses
import hashlib
import uuid
from pathlib import Path
from typing import Any

from rl_lightning.experiments.results import records

CHECKPOINT_KEY = "run"
_FILE = "run.json"


@dataclasses.dataclass(frozen=True)
class RunIdentity:
    id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    origin: str | None = None
    """The digest of the checkpoint that it started from."""
    has_unmarked: bool = False
    """Whether it began before checkpoints named their run."""

    @classmethod
    def read(cls, folder: Path) -> "RunIdentity":
        if not (record := records.read(folder / _FILE)):
            return cls(has_unmarked=True)
        return cls(str(record.get("id")), record.get("origin"), bool(record.get("has_unmarked")))

    def write(self, folder: Path) -> None:
        records.write(folder / _FILE, dataclasses.asdict(self))

    def marks(self, checkpoint: dict[str, Any]) -> bool:
        return checkpoint.get(CHECKPOINT_KEY) == self.id


def digest(path: str | Path) -> str | None:
    """None for what is no local file."""
    return hashlib.sha256(Path(path).read_bytes()).hexdigest() if Path(path).is_file() else None
