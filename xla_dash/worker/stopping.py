"""Ends a run between two steps, on Stop or at the end of a trial."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

from xla_dash.record import folder
from xla_dash.worker.probe import Probe

_PATIENCE_SECONDS = 8
# A real-time signal, which no training library handles.
_INTERRUPT = signal.SIGRTMIN + 3


class Stopped(BaseException):
    """Not an Exception, so that a loop's own `except Exception` lets it pass."""


class TrialOver(BaseException):
    pass


class Stopper:
    def __init__(self, run_folder: Path, trial_steps: int | None, probe: Probe) -> None:
        self._folder = run_folder
        self._trial_steps = trial_steps
        self._probe = probe
        self._requested_at: float | None = None
        self._may_interrupt = False
        self.updating = False
        # Lets a kernel that trains in its own thread answer the Stop button.
        self.between_steps: Callable[[], None] = lambda: None

    def check(self, training: bool) -> None:
        """Called as new work begins, so that the last step's logging and checkpoint are complete."""
        if self.updating:
            return
        try:  # noqa: SIM105 (`suppress` is three more calls, twice a step)
            self.between_steps()
        except Exception:  # A fault in a view must not end the training.
            pass
        if self._requested_at is not None:
            raise Stopped
        if training and self._trial_steps is not None and self._probe.updates >= self._trial_steps:
            raise TrialOver

    def allow_interrupts(self) -> None:
        """For a process of our own, whose target may be loading or stuck, and reach no step."""

        def interrupt(*_: object) -> None:
            if self._may_interrupt and not self.updating and self._probe.activity != "saving":
                self._may_interrupt = False
                raise Stopped

        # torch_xla.launch trains in a thread, which no signal can reach. The supervisor's kill does.
        if threading.current_thread() is threading.main_thread():
            signal.signal(_INTERRUPT, interrupt)
            self._may_interrupt = True

    def forbid_interrupts(self) -> None:
        self._may_interrupt = False

    def poll(self) -> None:
        if self._requested_at is None and folder.stop_requests(self._folder):
            self._requested_at = time.monotonic()
        if self._requested_at is None or not self._may_interrupt:
            return
        if self._probe.activity == "loading" or time.monotonic() - self._requested_at > _PATIENCE_SECONDS:
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
