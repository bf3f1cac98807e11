"""`Run`: a run's folder, finished or still being written, as users see it."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from xla_dash import figures
from xla_dash.errors import RunFailed, XlaDashError
from xla_dash.findings import find_all
from xla_dash.findings.finding import Finding
from xla_dash.record import folder
from xla_dash.record.columns import Floats, Series
from xla_dash.record.reader import Record
from xla_dash.record.schema import OUTPUT, RESULT, Status
from xla_dash.settings import Settings
from xla_dash.units import counted, format_seconds

if TYPE_CHECKING:
    import pandas

_CRASH_REPORT_CHARACTERS = 30_000
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Run:
    """One training run. Every property gives the state of the folder now."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._record = Record(path)
        # A dashboard's thread refreshes the record too.
        self.lock = threading.RLock()
        self._result: list[Any] = []

    @property
    def record(self) -> Record:
        with self.lock:
            self._record.refresh()
        return self._record

    @property
    def name(self) -> str:
        return self._record.manifest.name

    @property
    def settings(self) -> Settings:
        return self._record.manifest.settings

    @property
    def status(self) -> Status:
        return self.record.status

    @property
    def steps(self) -> int:
        return self.record.ranks[0].steps

    @property
    def findings(self) -> list[Finding]:
        with self.lock:
            return find_all(self.record)

    @property
    def notes(self) -> list[str]:
        """What the user should know that is not a fault, such as where the weights were kept."""
        record = self.record
        notes = list(dict.fromkeys(note for rank in record.ranks for note in rank.notes))
        if record.damaged_lines:
            notes.append(f"{counted(record.damaged_lines, 'damaged line')} of this run could not be read.")
        return notes

    @property
    def error(self) -> str | None:
        """The target's traceback, or why the run was killed."""
        record = self.record
        if record.end is None or record.status not in ("failed", "killed"):
            return None
        if record.failure:
            return record.failure.text
        tail = self.output_tail(_CRASH_REPORT_CHARACTERS)
        # Of faulthandler's report, the thread that crashed. It lists the innermost call first.
        crashed = (
            re.search(r"Current thread .*\n(?:  .*\n){1,12}", tail) if "Fatal Python error" in tail else None
        )
        return f"{crashed[0].rstrip() if crashed else tail[-2000:]}\n{record.end.reason}".strip()

    @property
    def output(self) -> str:
        """Everything that the target printed."""
        return self._read_output(0)

    def output_tail(self, size: int) -> str:
        """The end of the output as a terminal would show it, with progress bars in their last state."""
        text = _ESCAPES.sub("", self._read_output(-4 * size))
        return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))[-size:].rstrip()

    def _read_output(self, start: int) -> str:
        with contextlib.suppress(FileNotFoundError), (self.path / OUTPUT).open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size + start) if start else 0)
            return file.read().decode(errors="replace")
        return ""

    @property
    def summary(self) -> dict[str, Any]:
        """The object that `xla-dash report --json` prints."""
        with self.lock:
            record = self.record
            measured = figures.measure(record)
            loss = _by_step(record.loss, measured.steps)
        return {
            "name": self.name,
            "target": record.manifest.target,
            "path": str(self.path),
            "device": record.manifest.device,
            "status": record.status,
            "settings": msgspec.to_builtins(self.settings),
            **msgspec.to_builtins(measured),
            "final_loss": figures.finite_or_none(measured.final_loss),
            "loss": [figures.finite_or_none(value) for value in loss.tolist()],
            "findings": msgspec.to_builtins(self.findings),
            "notes": self.notes,
            "plan": msgspec.to_builtins(record.ranks[0].plan),
            "patches": dict(record.ranks[0].patches),
            "error": self.error,
            "versions": record.manifest.versions,
        }

    @property
    def result(self) -> Any:
        """What a function or cell returned, on the CPU; if it returned nothing, the model that it trained.

        This unpickles a file of the run's folder, so use it only on runs that you trust.
        """
        if not self._result:
            if self.status == "running":
                raise XlaDashError(f"Run {self.name!r} has no result yet. Call run.wait() first.")
            if not (self.path / RESULT).exists():
                return None
            with (self.path / RESULT).open("rb") as file:
                self.result = pickle.load(file)
        return self._result[0]

    @result.setter
    def result(self, value: Any) -> None:
        self._result = [value]

    def to_pandas(self) -> pandas.DataFrame:
        """One row a step: rank 0's figures and metrics, and the mean loss of all ranks."""
        import pandas

        with self.lock:
            record = self.record
            first = record.ranks[0]
            steps = first.steps
            compiled_at = np.array([event.step for event in first.compiles], dtype=int)
            host = record.host_bytes
            columns = {
                "seconds": first.time.array,
                "loss": _by_step(record.loss, steps),
                "compiles": np.bincount(compiled_at, minlength=steps + 1)[1 : steps + 1],
                "compile_seconds": np.bincount(compiled_at, [e.seconds for e in first.compiles], steps + 1)[
                    1 : steps + 1
                ],
                "host_bytes": np.interp(first.time.array, host.x.array, host.y.array)
                if len(host)
                else np.nan,
                "device_bytes": first.device_bytes.array,
                "samples": first.samples.array,
                "tokens": first.tokens.array,
            }
            for name, series in first.values.items():
                if name != "loss":
                    columns[f"logged_{name}" if name in columns else name] = _by_step(series, steps)
            return pandas.DataFrame(columns, index=pandas.RangeIndex(1, steps + 1, name="step"))

    def wait(self, tick: Callable[[], None] = lambda: None) -> Run:
        """Block until the run ends, and raise RunFailed if it failed or was killed.

        An interrupt stops the run, and a second one kills it.
        """
        try:
            self._until_ended(tick)
        except KeyboardInterrupt:
            self.stop(tick)
            raise
        if self.status in ("failed", "killed"):
            raise RunFailed(self)
        return self

    def stop(self, tick: Callable[[], None] = lambda: None) -> Run:
        """End the run at the next step boundary, and wait for that."""
        self.request_stop()
        try:
            self._until_ended(tick)
        except KeyboardInterrupt:
            self.request_stop()
            self._until_ended(tick)
            raise
        return self

    def request_stop(self) -> None:
        """Like `stop`, without the wait. A second request kills the run."""
        if self.status == "running":
            folder.request_stop(self.path)

    def _until_ended(self, tick: Callable[[], None]) -> None:
        while self.status == "running":
            tick()
            time.sleep(0.05)

    def __repr__(self) -> str:
        progress = f"{counted(self.steps, 'step')} in {format_seconds(self.record.seconds)}"
        return f"<Run {self.name!r}: {self.status}, {progress}>"


def _by_step(series: Series, steps: int) -> Floats:
    values = np.full(steps, np.nan)
    known = (series.x.array >= 1) & (series.x.array <= steps)
    values[series.x.array[known].astype(int) - 1] = series.y.array[known]
    return values


def load(path: str | os.PathLike[str]) -> Run:
    """Open a run by its folder, or by that folder's name under `xla_dash_runs/`."""
    given = Path(path).expanduser()
    named = Path(folder.DEFAULT_ROOT, given)
    return Run((named if not folder.is_run(given) and folder.is_run(named) else given).absolute())


def runs(root: str | os.PathLike[str] = folder.DEFAULT_ROOT) -> list[Run]:
    """The runs under `root`, oldest first. Folders that cannot be opened are left out."""
    found = []
    for path in Path(root).expanduser().absolute().glob("*"):
        with contextlib.suppress(XlaDashError, OSError):
            found.append(Run(path))
    return sorted(found, key=lambda run: run._record.manifest.started)


def earlier_runs(label: str | None, most: int) -> list[Run]:
    """The latest runs of one target, or of any."""
    return [run for run in runs() if label in (None, run._record.manifest.target)][-most:]
