"""Watches cheap counters, and traces a few steps when they show something that needs explaining."""

from __future__ import annotations

import threading
import time

import msgspec
import psutil

from xla_dash.record.schema import Clue, Traced
from xla_dash.worker import xla
from xla_dash.worker.batches import Batch
from xla_dash.worker.inquiry.check import Check
from xla_dash.worker.inquiry.retention import Retention
from xla_dash.worker.inquiry.tracing import Trace, Tracer
from xla_dash.worker.inquiry.window import Window
from xla_dash.worker.recorder import PERIOD_SECONDS, harmless

# The first steps are polled one by one, and later ones once a period.
_EARLY_STEPS = 16
_REPORT_SECONDS = 5
_LEAK_BYTES = 48 * 2**20
_MOST_TRIPS = 20


class Suspicion(Check):
    """Each kind of suspicion comes back at ever longer intervals, so a run traces few steps."""

    _window: Window | None = None
    _retention: Retention | None = None
    _recompiles = _polled_step = _streak = _steps_with_trips = _fallback_polls = 0
    _next_poll = _next_report = 0.0
    _recompiles_due = _trips_due = 2
    _leak_due = 4
    # Resident bytes and recompiles when the leak check last ran.
    _resident = (0, -1)

    def install(self) -> None:
        self._tracer = Tracer(self._is_training, self._tracing_failed)
        self._counts = self._read_counts()
        self._trips: dict[object, Clue] = {}
        self.probe.after_step.append(self._step_ended)
        self.session.patcher.update_hook(self._before_update)

    def _is_training(self) -> bool:
        return self.probe.activity == "training" and not self.session.rehearsing

    @harmless
    def _tracing_failed(self, error: Exception) -> None:
        raise error

    @harmless
    def _before_update(self, _: object) -> None:
        if self._window is None and threading.get_ident() == self.session.thread:
            self._tracer.stop()

    def _step_ended(self, step: int, batch: Batch, compiled: bool) -> None:
        self._recompiles += compiled and step > 1
        if step <= _EARLY_STEPS or time.monotonic() >= self._next_poll:
            self._poll(step)
        if threading.get_ident() != self.session.thread:
            return
        if self._window:
            self._take_trace(self._window, step, batch, compiled)
            return
        recompiling = self._recompiles >= self._recompiles_due
        tripping = step >= self._trips_due and max(self._streak, self._fallback_polls) >= 2
        leaking = step >= self._leak_due and self._is_leaking(step)
        if (recompiling or tripping or leaking) and self._tracer.start():
            self._window = Window(self.session.places, awaits_compiles=recompiling and self._recompiles > 2)
            self._retention = Retention() if leaking else None
            self._tracer.on_tensor = self._retention.saw if self._retention else None

    @staticmethod
    def _read_counts() -> tuple[int, int]:
        fallbacks = xla.fallbacks()
        return xla.host_reads(), sum(fallbacks.values()) - fallbacks.get(xla.SCALAR_READ, 0)

    def _poll(self, step: int) -> None:
        steps, earlier = step - self._polled_step, self._counts
        self._polled_step, self._counts = step, self._read_counts()
        self._next_poll = time.monotonic() + PERIOD_SECONDS
        every_step = self._counts[0] - earlier[0] >= steps
        self._streak = self._streak + steps if every_step else 0
        self._steps_with_trips += steps if every_step else min(steps, self._counts[1] - earlier[1])
        self._fallback_polls += self._counts[1] > earlier[1]
        if self._trips and self._next_poll > self._next_report:
            self._report_trips()

    def _is_leaking(self, step: int) -> bool:
        earlier, self._resident = self._resident, (psutil.Process().memory_info().rss, self._recompiles)
        self._leak_due = 2 * step
        return earlier[1] == self._recompiles and self._resident[0] - earlier[0] > _LEAK_BYTES

    def _take_trace(self, window: Window, step: int, batch: Batch, compiled: bool) -> None:
        trace, self._tracer.trace = self._tracer.trace, Trace()
        self.recorder.write(Traced(step))
        if trace is not None:
            window.add(step, batch, compiled, trace)
        if self._retention:
            self._retention.step_ended()
        if trace is None or window.is_complete:
            self._conclude(window, step)

    def _conclude(self, window: Window, step: int) -> None:
        self._tracer.stop()
        retention, self._window, self._retention = self._retention, None, None
        if retention and (site := retention.close()):
            self.recorder.write(Clue("retained", step, self.session.places.of(site)))
            self._leak_due = 64 * step
        recompiles = list(window.recompiles())
        self.recorder.write(*recompiles)
        self._recompiles_due = (8 if recompiles else 2) * max(self._recompiles, 1)
        self._trips_due, self._fallback_polls = 8 * step, 0
        for clue in window.trips():
            key = (clue.kind, clue.place, clue.subject)
            if key in self._trips or len(self._trips) < _MOST_TRIPS:
                first = self._trips.get(key, clue)
                self._trips[key] = msgspec.structs.replace(first, seconds=clue.seconds or first.seconds)
        self._report_trips()

    def _report_trips(self) -> None:
        self._next_report = time.monotonic() + _REPORT_SECONDS
        for clue in self._trips.values():
            seconds = clue.seconds and round(clue.seconds * self._steps_with_trips, 4)
            self.recorder.write(msgspec.structs.replace(clue, seconds=seconds))

    @harmless
    def finish(self) -> None:
        self._poll(self.probe.updates)
        if self._window:
            self._conclude(self._window, self.probe.updates)
        self._tracer.stop()
        self._report_trips()
