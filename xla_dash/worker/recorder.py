"""Buffers one rank's events, and keeps its file current from a thread of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable

from xla_dash.launch.job import Job
from xla_dash.record.schema import RANK_EVENTS, Event, Note
from xla_dash.record.writer import EventWriter

PERIOD_SECONDS = 0.25
_MOST_NOTES = 50


class Recorder:
    def __init__(self, job: Job, rank: int) -> None:
        self._writer = EventWriter(job.folder / RANK_EVENTS.format(rank), job.started)
        self.redact = job.redactor()
        self.now = self._writer.now
        self.write = self._writer.write
        self._notes: set[str] = set()
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def note(self, text: str) -> None:
        """Tell the user something, once."""
        if text not in self._notes and len(self._notes) < _MOST_NOTES:
            self._notes.add(text)
            self.write(Note(self.redact(text)))

    def every_period(self, *tasks: Callable[[], None]) -> None:
        """A thread, because the training thread is silent for the whole of a compile."""

        def beat() -> None:
            while not self._closing.wait(PERIOD_SECONDS):
                for task in tasks:
                    task()

        self._thread = threading.Thread(target=beat, name="xla_dash recorder", daemon=True)
        self._thread.start()

    def stop_beating(self) -> None:
        self._closing.set()
        if self._thread:
            self._thread.join()

    def close(self, *last: Event) -> None:
        self.write(*last)
        self._writer.close()
