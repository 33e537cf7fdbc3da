"""The loggers of a run's folder, which can go on from an earlier attempt's step."""

import csv
import io
import math
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from rl_lightning.core.files import first_unused, replacing
from rl_lightning.experiments.results.tables import FORMULA_STARTS
from rl_lightning.training.lightning_package import pl

_STEP = "env_steps"


class FolderTensorBoard(pl.loggers.TensorBoardLogger):
    """Writes into the very folder that it is given. The stock logger would expand a `$NAME` in its path."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, name="", version="", default_hp_metric=False)

    @property
    def log_dir(self) -> str:
        return self.save_dir

    def go_on_after(self, step: int) -> None:
        """Has TensorBoard hide what an earlier attempt logged after this step."""
        if any(Path(self.log_dir).glob("events.out.*")):
            restart = SessionLog(status=SessionLog.START)
            self.experiment._get_file_writer().add_event(Event(session_log=restart), step + 1)


class ProgressCSV(pl.loggers.Logger):
    """`progress.csv`: a row per logged env step, and a column per metric. Every row is on disk at once."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "progress.csv"
        self._columns: list[str] = []
        self._row: dict[str, Any] = {}
        self._row_start = 0

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return self._path.parent.name

    @property
    def save_dir(self) -> str:
        return str(self._path.parent)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The run's config.yaml has them."""

    @pl.utilities.rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if not self._columns:  # What is logged before a run goes on must not cost it its log.
            self.go_on_after(math.inf)
        step = self._row.get(_STEP, 0) if step is None else int(step)
        # A name can come from an env's info, and a spreadsheet would run one that looks like a formula.
        values = {
            "'" * name.startswith(FORMULA_STARTS) + name: float(value) for name, value in metrics.items()
        }
        if self._row and step != self._row[_STEP]:
            self._row, self._row_start = {}, self._path.stat().st_size
        self._row |= {_STEP: step, **values}
        if new := [name for name in self._row if name not in self._columns]:
            self._add_columns(new)
        with self._path.open("r+", newline="", encoding="utf-8") as file:
            file.seek(self._row_start)
            csv.DictWriter(file, self._columns).writerow(self._row)
            file.truncate()

    def go_on_after(self, step: float) -> None:
        """Keep an earlier attempt's rows up to this step. Later ones are done again, so a copy has them."""
        if not self._path.exists():
            return
        # A kill may have cut the last line short.
        reader = _reader(self._path.read_bytes().rpartition(b"\n")[0].decode("utf-8-sig"))
        self._columns = list(reader.fieldnames or [])
        try:
            rows = list(reader)
            kept = [row for row in rows if int(row[_STEP]) <= step]
        except (KeyError, ValueError):
            raise ValueError(f"{self._path} is not a run's log. Mend it, or move it away.") from None
        if len(kept) < len(rows):
            copy = first_unused(lambda number: self._path.with_stem(f"progress-attempt-{number}"))
            with replacing(copy) as partial:
                shutil.copyfile(self._path, partial)
        self._row = {}
        self._rewrite(kept)

    def _add_columns(self, names: list[str]) -> None:
        """Write the file again, wider, up to the current row."""
        earlier = self._path.read_bytes()[: self._row_start].decode() if self._columns else ""
        self._columns += names
        self._rewrite(_reader(earlier))

    def _rewrite(self, rows: Iterable[dict[str, str]]) -> None:
        with replacing(self._path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self._columns)
            writer.writeheader()
            writer.writerows(rows)
        self._row_start = self._path.stat().st_size


def _reader(text: str) -> csv.DictReader:
    return csv.DictReader(io.StringIO(text, newline=""))
