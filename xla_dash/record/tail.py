"""Reads what has been added to an event file."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import msgspec

from xla_dash.record import schema

_DECODER: msgspec.json.Decoder[schema.Event] = msgspec.json.Decoder(schema.Event)


class Tail:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._in_long_line = False
        self.damaged_lines = 0

    def new_events(self) -> Iterator[schema.Event]:
        try:
            if self._path.stat().st_size <= self._offset:
                return
            file = self._path.open("rb")
        except FileNotFoundError:
            return
        with file:
            file.seek(self._offset)
            while line := file.readline(schema.LONGEST_LINE):
                whole = line.endswith(b"\n")
                if not whole and len(line) < schema.LONGEST_LINE:
                    return  # Still being written, or torn by a kill.
                self._offset += len(line)
                skipping, self._in_long_line = self._in_long_line, not whole
                if skipping:
                    continue
                try:
                    yield _DECODER.decode(line)
                except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                    self.damaged_lines += 1
