"""The notebook's dashboard: controls and plots, kept in step with the run folders."""

from __future__ import annotations

import base64
import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from html import escape
from typing import Any

import ipywidgets as widgets
from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle, display

from xla_dash import devices, tuning
from xla_dash.comparison import COLUMNS, tabulate
from xla_dash.errors import RunFailed, XlaDashError
from xla_dash.record import folder
from xla_dash.settings import Settings, describe
from xla_dash.stored import Run, earlier_runs
from xla_dash.views import Rerun, Viewer, clicks, picture, text
from xla_dash.views.controls import Controls
from xla_dash.views.plots import Plots
from xla_dash.views.traces import COLOURS, RunTraces

_REFRESH_SECONDS = 0.4
_LISTEN_SECONDS = 0.05
_SNAPSHOT_SECONDS = 10
_LOG_CHARACTERS = 12_000
_WELCOME = "Run starts a demo that needs no download. Then tick bucketing and run it again."


class Dashboard(Viewer):
    _controls: Controls
    _rerun: Rerun

    def __init__(self) -> None:
        self._plots = Plots()
        self._shown: list[tuple[RunTraces, int]] = []
        self._settled_for: object = None
        self._hint = ""
        self._refusal = ""
        self._snapshot = DisplayHandle()
        self._lock = threading.RLock()
        self._tuning = self._tuning_stopped = False
        self._following = False
        self._attended = False
        self._refreshed_at = self._listened_at = self._snapshot_at = 0.0

    def show(self, run: Run, rerun: Rerun) -> None:
        manifest = run.record.manifest
        earlier = earlier_runs(manifest.target, most=len(COLOURS) - 1) if callable(rerun) else []
        self._display([*(other for other in earlier if other.path != run.path), run], run.settings, rerun)

    def show_earlier(self, settings: Settings, rerun: Rerun) -> None:
        self._hint = _WELCOME
        self._display(earlier_runs(None, most=len(COLOURS) - 1), settings, rerun)

    def _display(self, runs: list[Run], settings: Settings, rerun: Rerun) -> None:
        self._rerun = rerun
        self._controls = Controls(
            settings, devices.detect(os.environ), rerun if isinstance(rerun, str) else None
        )
        self._controls.run.on_click(self._start_again)
        self._controls.tune.on_click(self._start_tuning)
        self._controls.stop.on_click(self._stop)
        self._plots.observe(lambda _: self._refresh(), ["ranks_apart", "window"])
        self._plots.on_msg(self._resend)
        for run in runs:
            self._add(run)
        self._refresh(snapshot=False)
        display(widgets.VBox([self._controls.box, self._plots]))
        self._snapshot.display(self._still(), raw=True)
        self._follow()

    @property
    def _runs(self) -> list[Run]:
        return [plotted.run for plotted, _ in self._shown]

    def _add(self, run: Run) -> None:
        with self._lock:
            del self._shown[: 1 - len(COLOURS)]
            free = set(range(len(COLOURS))) - {colour for _, colour in self._shown}
            self._shown.append((RunTraces(run), min(free)))

    def _start(self, settings: Settings) -> Run:
        assert callable(self._rerun)
        self._add(run := Run(self._rerun(settings)))
        self._refusal = self._hint = ""
        self._refresh()
        self._follow()
        return run

    @contextlib.contextmanager
    def _showing_refusals(self) -> Iterator[None]:
        try:
            yield
        except XlaDashError as error:
            self._refusal = str(error)
        finally:
            self._tuning = False
            self._refresh()

    def _start_again(self, _: object) -> None:
        if not self._is_running():
            with self._showing_refusals():
                self._start(self._controls.settings)

    def _start_tuning(self, _: object) -> None:
        def trial(settings: Settings) -> Run:
            run = self._start(settings)
            with contextlib.suppress(RunFailed):
                run.stop() if self._tuning_stopped else run.wait()
            return run

        def tune() -> None:
            with self._showing_refusals():
                advice = tuning.tune(trial, self._controls.settings)
                self._hint = "\n".join(advice.lines)
                if advice.best:
                    self._controls.choose(advice.best)

        if not self._is_running():
            self._tuning, self._tuning_stopped = True, False
            threading.Thread(target=tune, name="xla_dash tuning", daemon=True).start()

    def _stop(self, _: object) -> None:
        self._tuning_stopped = True  # The click may fall between two trials.
        self._runs[-1].request_stop()
        self._refresh()

    def _is_running(self) -> bool:
        return self._tuning or (bool(self._shown) and self._runs[-1].status == "running")

    def _resend(self, *_: object) -> None:
        """The front end has heard nothing for a while: Colab drops what a thread sends (colabtools#3373)."""
        self._refresh()
        self._plots.send_state(["settled", "live", "board", "output"])
        for control in self._controls.box.children:
            control.send_state()
        if not self._is_running():
            self._snapshot.update(self._still(), raw=True)

    def _follow(self) -> None:
        """Keep refreshing from a thread until every run has ended."""

        def follow() -> None:
            while True:
                time.sleep(_REFRESH_SECONDS)
                with self._lock:
                    if not self._attended or time.monotonic() - self._refreshed_at > 2 * _REFRESH_SECONDS:
                        self._refresh()
                    if not self._plots.live:
                        self._following = False
                        return

        with self._lock:
            if self._plots.live and not self._following:
                self._following = True
                threading.Thread(target=follow, name="xla_dash dashboard", daemon=True).start()

    @contextlib.contextmanager
    def attending(self) -> Iterator[Callable[[], None]]:
        def tick() -> None:
            now = time.monotonic()
            if now - self._listened_at > _LISTEN_SECONDS:
                self._listened_at = now
                listen()
            if now - self._refreshed_at > _REFRESH_SECONDS:
                self._refresh()

        self._attended = True
        try:
            with clicks.heard(getattr(get_ipython(), "kernel", None)) as listen:
                yield tick
        finally:
            self._attended = False
            self._resend()

    def _refresh(self, snapshot: bool = True) -> None:
        with self._lock, self._plots.hold_sync():
            plots = self._plots
            self._refreshed_at = time.monotonic()
            ended = [shown for shown in self._shown if shown[0].run.status != "running"]
            wanted = ([id(plotted) for plotted, _ in ended], plots.ranks_apart, list(plots.window))
            changed = wanted != self._settled_for
            if changed:
                self._settled_for = wanted
                plots.settled = [plots.frame(*shown) for shown in ended]
            plots.live = [plots.frame(*shown) for shown in self._shown if shown not in ended]
            plots.board = self._board()
            if self._shown:
                latest = self._runs[-1]
                plots.output = latest.output_tail(_LOG_CHARACTERS)
                self._controls.reflect(
                    self._tuning or self._shown[-1] not in ended, bool(folder.stop_requests(latest.path))
                )
            if snapshot and (changed or self._refreshed_at - self._snapshot_at > _SNAPSHOT_SECONDS):
                self._snapshot.update(self._still(), raw=True)

    def _status(self) -> tuple[list[str], float | None]:
        *earlier, latest = self._runs
        # A plain loop does not say how long it is, but an earlier run of it does.
        alike = (latest.record.manifest.target, latest.settings.nprocs, "finished", None)
        lengths = [
            run.steps
            for run in earlier
            if (run.record.manifest.target, run.settings.nprocs, run.status, run.settings.steps) == alike
        ]
        return text.status(latest, lengths[-1] if lengths and latest.status == "running" else None)

    def _board(self) -> dict[str, Any]:
        board: dict[str, Any] = {"hint": self._hint, "error": self._refusal, "columns": COLUMNS}
        board["tuning"] = self._tuning
        if not self._shown:
            return board
        latest = self._runs[-1]
        parts, progress = self._status()
        plan = latest.record.ranks[0].plan
        return board | {
            "name": latest.name,
            "state": latest.status,
            "status": parts,
            "progress": progress,
            "error": self._refusal or latest.error,
            "rows": tabulate(self._runs).rows,
            "colours": [COLOURS[colour] for _, colour in self._shown],
            "findings": [{"code": f.code, "message": f.message, "fix": f.fix} for f in latest.findings],
            "notes": latest.notes,
            "plan": plan
            and {
                "text": text.describe_plan(plan),
                "lengths": plan.lengths,
                "edges": sorted({bucket[1] for bucket in plan.buckets}),
            },
            "patches": latest.record.ranks[0].patches.copy(),
        }

    def _still(self) -> dict[str, str]:
        """A picture and a summary, for a saved notebook or a front end with no widgets."""
        self._snapshot_at = time.monotonic()
        if not self._shown:
            return {"text/plain": ""}
        latest, table = self._runs[-1], tabulate(self._runs)
        svg = picture.draw(
            [(f"{p.run.name} ({describe(p.run.settings)})", colour, p.traces()) for p, colour in self._shown]
        )
        words = [f"{latest.name}: {' · '.join(self._status()[0])}", *text.messages(latest)]
        paragraphs = "".join(f"<p>{escape(paragraph)}</p>" for paragraph in words)
        image = base64.b64encode(svg.encode()).decode()
        return {
            # A live widget hides its own picture by this class.
            "text/html": f'<div class="xd-still-{self._plots.key} tex2jax_ignore mathjax_ignore">{paragraphs}'
            f'<img alt="Host RAM, device memory, compiles and loss" src="data:image/svg+xml;base64,{image}">'
            f"{table._repr_html_()}</div>",
            "image/svg+xml": svg,
            "text/plain": "\n\n".join([*words, str(table)]),
        }
