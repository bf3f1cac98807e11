"""Stores the target's output, without secrets and within a limit."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from xla_dash.record.schema import OUTPUT
from xla_dash.record.writer import Appender
from xla_dash.redaction import Redactor

LIMIT_BYTES = 64 * 2**20
_TAIL_CHARACTERS = 64 * 2**10
_UNFINISHED_WORD = re.compile(r"(?<!\S)\S{1,512}\Z")


class OutputLog:
    def __init__(self, folder: Path, redact: Redactor, limit: int = LIMIT_BYTES) -> None:
        self._file = Appender(folder / OUTPUT)
        self._redact = redact
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._room = limit
        self._held = ""
        self._tail = ""

    def add(self, data: bytes) -> None:
        text = self._held + self._decoder.decode(data)
        # A secret may be split between two reads, so the last word waits for its end.
        word = _UNFINISHED_WORD.search(text, max(0, len(text) - 513))
        cut = word.start() if word else len(text)
        self._held = text[cut:]
        self._store(text[:cut])

    def _store(self, text: str) -> None:
        text = self._redact(text)
        if self._room <= 0:
            self._tail = (self._tail + text)[-_TAIL_CHARACTERS:]
            return
        data = text.encode()
        self._room -= len(data)
        self._file.append(data)
        if self._room <= 0:
            self._file.append(b"\n[xla_dash: too much output. Only its end will be added, after the run.]\n")

    def close(self) -> None:
        self._store(self._held)
        self._file.append(self._tail.encode())
        self._file.close()
