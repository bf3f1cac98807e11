"""Appends events to a run folder."""

from __future__ import annotations

import os
import time
from pathlib import Path

import msgspec

from xla_dash.record.schema import Event


class Appender:
    """An unbuffered append-only file. A full disk ends the recording, never the training."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)
        self._broken = False

    def append(self, data: bytes) -> None:
        if self._broken or self._file.closed:
            return
        try:
            # Nothing may follow a torn line, or the reader would meet it in mid-file.
            self._broken = os.write(self._file.fileno(), data) < len(data)
        except OSError:
            self._broken = True

    def close(self) -> None:
        self._file.close()


class EventWriter(Appender):
    def __init__(self, path: Path, started: float) -> None:
        super().__init__(path)
        self._encoder = msgspec.json.Encoder()
        self.started = started

    def now(self) -> float:
        return round(time.time() - self.started, 5)

    def write(self, *events: Event) -> None:
        self.append(self._encoder.encode_lines(events))
