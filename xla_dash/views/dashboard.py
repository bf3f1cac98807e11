"""The notebook's dashboard: controls and plots, kept in step with the run folders."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import ipywidgets as widgets
from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle, display
from msgspec.structs import replace

from xla_dash import devices, ram_forecast, stored, tuning
from xla_dash.errors import RunFailed, XlaDashError
from xla_dash.record import folder
from xla_dash.settings import Settings, as_options
from xla_dash.stored import Run
from xla_dash.views import Rerun, Viewer, board, clicks, exports, picture
from xla_dash.views.controls import Controls
from xla_dash.views.plots import Plots
from xla_dash.views.traces import COLOURS, RunTraces

_REFRESH_SECONDS = 0.4
_LISTEN_SECONDS = 0.05
_SNAPSHOT_SECONDS = 10
_LOG_CHARACTERS = 12_000
_WELCOME = "Run starts the lesson chosen above, which needs no download. Then try the fix that it suggests."


class Dashboard(Viewer):
    _controls: Controls
    _rerun: Rerun

    def __init__(self) -> None:
        self._plots = Plots()
        self._shown: list[tuple[RunTraces, int]] = []
        self._settled_for: object = None
        self._hidden: list[Run] = []
        # What Run starts, once that is known.
        self._target: str | None = None
        self._precompiling: Run | None = None
        self._hint = ""
        self._refusal = ""
        self._snapshot = DisplayHandle()
        self._lock = threading.RLock()
        self._tuning = self._tuning_stopped = False
        self._following = False
        self._attended = False
        self._refreshed_at = self._listened_at = self._snapshot_at = 0.0

    def show(self, run: Run, rerun: Rerun) -> None:
        self._target = run.target
        earlier = self._earlier(run.target) if callable(rerun) else []
        self._display([*(other for other in earlier if other.path != run.path), run], run.settings, rerun, {})

    def show_earlier(self, settings: Settings, lessons: Mapping[str, Rerun]) -> None:
        self._hint = _WELCOME
        self._display(self._earlier(None), settings, next(iter(lessons.values())), lessons)

    def _earlier(self, target: str | None) -> list[Run]:
        alike = [run for run in stored.runs() if target in (None, run.target)]
        self._hidden = [run for run in alike if run.hidden]
        return [run for run in alike if not run.hidden][1 - len(COLOURS) :]

    def _display(
        self, runs: list[Run], settings: Settings, rerun: Rerun, lessons: Mapping[str, Rerun]
    ) -> None:
        self._rerun, why_fixed = rerun, rerun if isinstance(rerun, str) else None
        controls = self._controls = Controls(settings, devices.detect(os.environ), why_fixed, list(lessons))
        controls.run.on_click(lambda _: self._start_again())
        controls.precompile.on_click(self._precompile)
        controls.tune.on_click(self._start_tuning)
        controls.stop.on_click(self._stop)
        controls.on_change(self._refresh)
        controls.lesson.observe(lambda change: self._choose_lesson(lessons[change["new"]]), "value")
        self._plots.observe(lambda _: self._refresh(), ["ranks_apart", "window"])
        self._plots.on_msg(self._hear)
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
        self._target, self._refusal, self._hint = run.target, "", ""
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
            self._refresh()

    def _choose_lesson(self, rerun: Rerun) -> None:
        self._rerun, self._target = rerun, None
        self._refresh()

    def _start_again(self, **changes: Any) -> None:
        if not self._is_running():
            with self._showing_refusals():
                self._start(replace(self._controls.settings, **changes))

    def _precompile(self, _: object) -> None:
        """Over the buckets that a run has planned, if one has."""
        settings = self._controls.settings
        edges = next(
            (run.edges for run in reversed(self._runs) if run.target == self._target and run.edges), ()
        )
        self._start_again(precompile=True, buckets=settings.buckets or (edges if settings.bucketing else ()))
        self._precompiling = next((run for run in self._runs[-1:] if run.settings.precompile), None)

    def _hear(self, _: object, message: dict[str, Any], buffers: object) -> None:
        """What the user did in the front end."""
        with self._lock, self._showing_refusals():
            run = next((run for run in self._runs if str(run.path) == message.get("path")), None)
            match message["action"]:
                case "refresh":
                    self._resend()
                case "fix":
                    self._apply_fix(message["code"], message["options"])
                case "download" if self._shown:
                    content = exports.FORMATS[message["suffix"]](self._runs).encode()
                    self._plots.send({"file": f"{self._runs[-1].path.name}.{message['suffix']}"}, [content])
                case "rename" if run:
                    run.rename(message["name"])
                case "hide" if run:
                    self._hide(run)
                case "delete" if run:
                    run.delete()
                    self._remove(run)
                case "unhide":
                    self._unhide()

    def _apply_fix(self, code: str, options: str) -> None:
        for finding in self._runs[-1].findings:
            if (finding.code, as_options(finding.toggles)) == (code, options):
                self._controls.choose(replace(self._controls.settings, **finding.toggles))
                self._start_again()
                return

    def _remove(self, run: Run) -> None:
        self._shown = [shown for shown in self._shown if shown[0].run is not run]

    def _hide(self, run: Run) -> None:
        if run.status == "running":  # It could no longer be stopped.
            raise XlaDashError(f"Run {run.name!r} is still running. Stop it first.")
        run.hide()
        self._hidden.append(run)
        self._remove(run)

    def _unhide(self) -> None:
        shown, self._shown = self._runs, []
        for run in sorted([*self._hidden, *shown], key=lambda run: run.record.manifest.started):
            if run.hidden:
                run.hide(False)
            self._add(run)
        self._hidden = []

    def _start_tuning(self, _: object) -> None:
        def trial(settings: Settings) -> Run:
            run = self._start(settings)
            with contextlib.suppress(RunFailed):
                run.stop() if self._tuning_stopped else run.wait()
            return run

        def tune() -> None:
            with self._showing_refusals():
                try:
                    advice = tuning.tune(trial, self._controls.settings)
                finally:
                    self._tuning = False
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

    def _resend(self) -> None:
        """The front end has heard nothing for a while: Colab drops what a thread sends (colabtools#3373)."""
        self._refresh()
        self._plots.send_state(["settled", "live", "words", "output"])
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
            wanted = (
                [(id(plotted), plotted.run.name) for plotted, _ in ended],
                plots.ranks_apart,
                list(plots.window),
            )
            changed = wanted != self._settled_for
            if changed:
                self._settled_for = wanted
                plots.settled = [plots.frame(*shown) for shown in ended]
            plots.live = [plots.frame(*shown) for shown in self._shown if shown not in ended]
            plots.words = self._words()
            plots.output = self._runs[-1].output_tail(_LOG_CHARACTERS) if self._shown else ""
            self._update_controls()
            if snapshot and (changed or self._refreshed_at - self._snapshot_at > _SNAPSHOT_SECONDS):
                self._snapshot.update(self._still(), raw=True)

    def _update_controls(self) -> None:
        controls, running = self._controls, self._is_running()
        own = (
            [run.record for run in self._runs if run.target == self._target] if callable(self._rerun) else []
        )
        stopping = running and any(folder.stop_requests(run.path) for run in self._runs[-1:])
        controls.reflect(
            running, stopping, ram_forecast.advise(own, controls.settings, controls.nprocs.options)
        )
        if self._precompiling and self._precompiling.status != "running":
            edges, self._precompiling = self._precompiling.edges, None
            controls.choose(replace(controls.settings, buckets=edges))

    def _words(self) -> dict[str, Any]:
        alike = [run for run in self._runs if run.target == self._runs[-1].target]
        words = board.words(self._runs, [colour for _, colour in self._shown], alike) if alike else {}
        is_own = any(run.target == self._target for run in self._runs[-1:])
        return words | {
            "hint": self._hint,
            "error": self._refusal or words.get("error"),
            "tuning": self._tuning,
            "paths": [str(run.path) for run in self._runs],
            "hidden": len(self._hidden),
            "can_rerun": callable(self._rerun) and is_own and not self._is_running(),
        }

    def _still(self) -> dict[str, str]:
        self._snapshot_at = time.monotonic()
        return picture.still(self._shown, self._plots.key) if self._shown else {"text/plain": ""}
