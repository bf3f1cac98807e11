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
from xla_dash.record.schema import REAL_TOKENS, RESULT, Status
from xla_dash.settings import Settings
from xla_dash.units import counted, format_seconds

if TYPE_CHECKING:
    import pandas

_ERROR_CHARACTERS = 2000
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Run:
    """One training run. Every property gives the state of the folder now."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._record = Record(path)
        # A dashboard's thread refreshes the record too.
        self.lock = threading.RLock()
        self._result: list[Any] = []
        self._label = folder.read_label(path)

    @property
    def record(self) -> Record:
        with self.lock:
            self._record.refresh()
        return self._record

    @property
    def name(self) -> str:
        return self._label.name or self._record.manifest.name

    @property
    def target(self) -> str:
        return self._record.manifest.target

    @property
    def edges(self) -> tuple[int, ...]:
        """The lengths that bucketing padded to."""
        plan = self.record.ranks[0].plan
        return tuple(sorted({edge for bucket in plan.buckets for edge in bucket[1:]})) if plan else ()

    @property
    def hidden(self) -> bool:
        return self._label.hidden

    def rename(self, name: str) -> None:
        """Change the run's label. Its folder stays where it is."""
        self._relabel(name=" ".join(name.split())[:200] or None)

    def hide(self, hidden: bool = True) -> None:
        """Leave the run out of the dashboard's plots."""
        self._relabel(hidden=hidden)

    def _relabel(self, **changes: Any) -> None:
        label = msgspec.structs.replace(folder.read_label(self.path), **changes)
        folder.write_label(self.path, label)
        self._label = label

    def delete(self) -> None:
        """Remove the run's record, result and kept weights, and the checkpoints of a trial or a rerun."""
        if self.status == "running":
            raise XlaDashError(f"Run {self.name!r} is still running. Stop it first.")
        folder.delete(self.path)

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
        if record.end and record.end.disk_full:
            notes.append("The disk filled up, so this record may stop short of the training.")
        if self.settings.precompile and record.status == "finished":
            edges = ",".join(map(str, self.edges))
            pinned = f" Train with `--buckets {edges}` to use them." if edges else ""
            notes.append(f"The graphs are compiled, and nothing was trained.{pinned}")
        return notes

    @property
    def error(self) -> str | None:
        """The target's traceback, or why the run was killed."""
        record = self.record
        if record.end is None or record.status not in ("failed", "killed"):
            return None
        reason = record.failure.text if record.failure else record.end.reason
        if record.end.stack:
            return "\n".join(
                [
                    "Python stack (most recent call last):",
                    *(f"  {line}" for line in record.end.stack),
                    str(reason),
                ]
            )
        return reason if record.failure else f"{self.output_tail(_ERROR_CHARACTERS)}\n{reason}".strip()

    @property
    def output(self) -> str:
        """Everything that the target printed. Under an outside launcher, one command's after another's."""
        return "".join(_read_end(path, 0) for path in self.record.outputs)

    def output_tail(self, size: int) -> str:
        """The end of the output as a terminal would show it, with progress bars in their last state."""
        text = _ESCAPES.sub("", "".join(_read_end(path, 4 * size) for path in self.record.outputs[:1]))
        return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))[-size:].rstrip()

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
            "peak_host_bytes_by_phase": dict(record.ram.by_phase),
            "peak_host_bytes_by_holder": record.ram.fullest.holders if record.ram.fullest else {},
            "final_loss": figures.finite_or_none(measured.final_loss),
            "loss": [figures.finite_or_none(value) for value in loss.tolist()],
            "findings": msgspec.to_builtins(self.findings),
            "notes": self.notes,
            "plan": msgspec.to_builtins(record.ranks[0].plan),
            "patches": dict(record.ranks[0].patches),
            "error": self.error,
            "versions": record.manifest.versions,
            "commit": record.manifest.commit,
            "variables": record.manifest.variables,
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

    def columns(self) -> dict[str, Floats]:
        """One value a step: rank 0's figures and metrics, and the mean loss of all ranks."""
        with self.lock:
            record = self.record
            first, host = record.ranks[0], record.host_bytes
            steps = first.steps
            compiled_at = np.array([event.step for event in first.compiles], dtype=int)
            took = [event.seconds for event in first.compiles]
            columns: dict[str, Any] = {
                "seconds": first.time.array,
                "loss": _by_step(record.loss, steps),
                "compiles": np.bincount(compiled_at, minlength=steps + 1)[1 : steps + 1],
                "compile_seconds": np.bincount(compiled_at, took, steps + 1)[1 : steps + 1],
                "host_bytes": record.ram.at(first.time.array) if len(host) else np.full(steps, np.nan),
                "device_bytes": first.device_bytes.array,
                "samples": first.samples.array,
                "tokens": first.tokens.array,
                REAL_TOKENS: _by_step(first.real_tokens, steps),
            }
            for name, series in first.values.items():
                if name != "loss":
                    columns[f"logged_{name}" if name in (*columns, "step") else name] = _by_step(
                        series, steps
                    )
            return columns

    def to_pandas(self) -> pandas.DataFrame:
        import pandas

        columns = self.columns()
        return pandas.DataFrame(columns, index=pandas.RangeIndex(1, len(columns["seconds"]) + 1, name="step"))

    def export(self, file: str | os.PathLike[str]) -> None:
        """Write a report (.html), the steps (.csv) or a summary (.md)."""
        from xla_dash.views import exports

        exports.write([self], file)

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


def _read_end(path: Path, size: int) -> str:
    """All of it, if `size` is 0."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - size) if size else 0)
        return file.read().decode(errors="replace")
    return ""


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
