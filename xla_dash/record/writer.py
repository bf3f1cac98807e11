"""Appends events to a run folder."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

import msgspec

from xla_dash.record.schema import HOST_EVENTS, SPARE_END, End, Event

_SPARE_BYTES = 16 * 2**10


class Appender:
    """An unbuffered append-only file. A full disk ends the recording, never the training."""

    def __init__(self, path: Path) -> None:
        self.is_broken = False
        self._file = None
        try:
            self._file = path.open("ab", buffering=0)
        except OSError:
            self.is_broken = True

    def append(self, data: bytes) -> None:
        if self.is_broken or not data or self._file is None or self._file.closed:
            return
        try:
            # Nothing may follow a torn line, or the reader would meet it in mid-file.
            self.is_broken = os.write(self._file.fileno(), data) < len(data)
        except OSError:
            self.is_broken = True

    def close(self) -> None:
        if self._file:
            self._file.close()


class EventWriter(Appender):
    def __init__(self, path: Path, started: float) -> None:
        super().__init__(path)
        self.started = started

    def now(self) -> float:
        return round(time.time() - self.started, 5)

    def write(self, *events: Event) -> None:
        self.append(b"".join(msgspec.json.encode(event) + b"\n" for event in events))


class HostWriter(EventWriter):
    """Sets room aside for the run's end, so that a run which fills the disk is not taken for a killed one."""

    def __init__(self, folder: Path, part: str, started: float) -> None:
        super().__init__(folder / HOST_EVENTS.format(part), started)
        self._spare = folder / SPARE_END.format(part)

    def reserve(self) -> None:
        self._spare.write_bytes(b" " * _SPARE_BYTES)

    def end(self, end: End) -> None:
        self.write(end)
        self.close()
        with contextlib.suppress(OSError):
            if self.is_broken:
                with self._spare.open("r+b") as spare:
                    spare.write(msgspec.json.encode(msgspec.structs.replace(end, disk_full=True)) + b"\n")
            else:
                self._spare.unlink()
