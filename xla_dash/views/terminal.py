"""Live progress in a terminal, under the target's own output."""

from __future__ import annotations

import codecs
import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping

from rich.console import Console
from rich.live import Live
from rich.text import Text

from xla_dash.comparison import tabulate
from xla_dash.launch import outside
from xla_dash.record.schema import OUTPUT
from xla_dash.settings import Settings
from xla_dash.stored import Run, runs
from xla_dash.views import Rerun, Viewer, text

_REDRAW_SECONDS = 0.25
# Where the output is a file or a pipe, each status is a line of its own.
_LOG_SECONDS = 10


class Terminal(Viewer):
    _run: Run

    def __init__(self) -> None:
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._open_line = ""
        self._due = 0.0
        self._member: outside.Membership | None = None

    @property
    def _speaks(self) -> bool:
        """Of an outside launcher's commands, the first gives the progress and the report."""
        return self._member is None or self._member.index == 0

    def show(self, run: Run, rerun: Rerun) -> None:
        self._run = run
        manifest = run.record.manifest
        if manifest.launch and run.status == "running":
            self._member = outside.detect(os.environ, manifest.device == "TPU", run.settings.out)
        if run.status != "running":
            print(text.report(run))

    def show_earlier(self, settings: Settings, lessons: Mapping[str, Rerun]) -> None:
        earlier = [run for run in runs() if not run.hidden][-5:]
        print(tabulate(earlier) if earlier else "No runs here yet.")
        print(f"Try `%xla_dash demo LESSON`, with one of: {', '.join(lessons)}.")

    @contextlib.contextmanager
    def attending(self) -> Iterator[Callable[[], None]]:
        console = Console(stderr=True)
        live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty())
        try:
            with live if console.is_terminal else contextlib.nullcontext():
                yield lambda: self._update(live)
        finally:
            self._copy_output()
            if self._open_line:
                print(self._open_line.rpartition("\r")[2])
            record = self._run.record
            # A traceback is in the output that was just copied.
            if self._speaks:
                print(f"\n{text.report(self._run, with_error=False)}")
            if record.status in ("failed", "killed") and record.end:
                last_line = record.failure.text.splitlines()[-1] if record.failure else record.end.reason
                print(f"\nxla-dash: {record.status}: {last_line}", file=sys.stderr)

    def _update(self, live: Live) -> None:
        self._copy_output()
        if time.monotonic() < self._due or not self._speaks:
            return
        line = " · ".join(text.status(self._run)[0])
        if live.console.is_terminal:
            bar = self._open_line.rpartition("\r")[2]
            live.update(
                Text.assemble(Text.from_ansi(f"{bar}\n" if bar else ""), (line, "bold cyan")), refresh=True
            )
        else:
            print(f"[xla-dash] {line}", file=sys.stderr, flush=True)
        self._due = time.monotonic() + (_REDRAW_SECONDS if live.console.is_terminal else _LOG_SECONDS)

    def _copy_output(self) -> None:
        path = self._run.path / OUTPUT.format(self._member.part if self._member else "")
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(self._offset)
            data = file.read()
            self._offset += len(data)
            *lines, self._open_line = (self._open_line + self._decoder.decode(data)).split("\n")
            for line in lines:
                print(line.rstrip("\r").rpartition("\r")[2])
            sys.stdout.flush()
