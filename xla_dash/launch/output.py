"""Stores the target's output, without secrets and within a limit."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from xla_dash.record.writer import Appender
from xla_dash.redaction import Redactor

LIMIT_BYTES = 64 * 2**20
_TAIL_CHARACTERS = 64 * 2**10
_UNFINISHED_WORD = re.compile(r"(?<!\S)\S{1,512}\Z")


class OutputLog:
    def __init__(self, path: Path, redact: Redactor, limit: int = LIMIT_BYTES) -> None:
        self._file = Appender(path)
        # The end of the output, whether or not the disk had room for it.
        self.recent = ""
        self._open_line = ""
        self._redact = redact
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._room = limit
        self._held = ""
        self._dropped = 0

    def add(self, data: bytes) -> str:
        """Returns the lines that `data` completed."""
        text = self._held + self._decoder.decode(data)
        # A secret may be split between two reads, so the last word waits for its end.
        word = _UNFINISHED_WORD.search(text, max(0, len(text) - 513))
        cut = word.start() if word else len(text)
        self._held = text[cut:]
        lines, _, rest = (self._open_line + self._store(text[:cut])).rpartition("\n")
        self._open_line = rest[-_TAIL_CHARACTERS:]
        return lines

    def _store(self, text: str) -> str:
        text = self._redact(text)
        self.recent = (self.recent + text)[-_TAIL_CHARACTERS:]
        if self._room <= 0:
            self._dropped += len(text)
            return text
        data = text.encode()
        self._room -= len(data)
        self._file.append(data)
        if self._room <= 0:
            self._file.append(b"\n[xla_dash: too much output. Only its end will be added, after the run.]\n")
        return text

    def close(self) -> None:
        self._store(self._held)
        self._file.append(self.recent[-self._dropped :].encode() if self._dropped else b"")
        self._file.close()
