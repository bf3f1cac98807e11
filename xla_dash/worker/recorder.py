"""Buffers one rank's events, and keeps its file current from threads of its own."""

from __future__ import annotations

import functools
import queue
import threading
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from xla_dash.launch.job import Job
from xla_dash.record.schema import RANK_EVENTS, Event, Note
from xla_dash.record.writer import EventWriter

PERIOD_SECONDS = 0.25
_MOST_NOTES = 50
_LONGEST_NOTE = 1000


class Beat(threading.Thread):
    """Runs its tasks once a period."""

    def __init__(self, tasks: tuple[Callable[[], None], ...]) -> None:
        super().__init__(name="xla_dash recorder", daemon=True)
        self._tasks = tasks
        self._goes_on: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def run(self) -> None:
        while self._wait():
            for task in self._tasks:
                task()

    def _wait(self) -> bool:
        try:
            return self._goes_on.get(timeout=PERIOD_SECONDS)
        except queue.Empty:
            return True

    def hurry(self) -> None:
        if self._goes_on.empty():
            self._goes_on.put(True)

    def end(self) -> None:
        self._goes_on.put(False)


class Recorder:
    def __init__(self, job: Job, rank: int) -> None:
        self._writer = EventWriter(job.folder / RANK_EVENTS.format(rank), job.started)
        self.redact = job.redactor()
        self.now = self._writer.now
        self.write = self._writer.write
        self._notes: set[str] = set()
        self._beats: list[Beat] = []

    def note(self, text: str) -> None:
        """Tell the user something, once."""
        if text not in self._notes and len(self._notes) < _MOST_NOTES:
            self._notes.add(text)
            self.write(Note(self.redact(text)[:_LONGEST_NOTE]))

    def every_period(self, *tasks: Callable[[], None]) -> Beat:
        """A thread, because the training thread is silent for the whole of a compile."""
        beat = Beat(tasks)
        self._beats.append(beat)
        beat.start()
        return beat

    def stop_beating(self) -> None:
        for beat in self._beats:
            beat.end()
        for beat in self._beats:
            beat.join()

    def close(self, *last: Event) -> None:
        self.write(*last)
        self._writer.close()


class _Observer(Protocol):
    recorder: Recorder


_O = TypeVar("_O", bound=_Observer)
_P = ParamSpec("_P")


def harmless(method: Callable[Concatenate[_O, _P], None]) -> Callable[Concatenate[_O, _P], None]:
    """A fault in our observing must never end the user's run."""

    @functools.wraps(method)
    def guarded(observer: _O, /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        try:
            method(observer, *args, **kwargs)
        except Exception as error:
            observer.recorder.note(
                f"Some figures are missing, and training went on. Please report this fault of xla_dash:"
                f" {method.__name__} raised {type(error).__name__}: {str(error)[:200]}"
            )

    return guarded
