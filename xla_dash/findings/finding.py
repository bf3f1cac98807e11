from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec

from xla_dash.record.reader import Record
from xla_dash.record.schema import Clue, ClueKind, Place


class Finding(msgspec.Struct, frozen=True):
    code: str
    message: str
    fix: str
    file: str | None = None
    line: int | None = None
    # That line's text, and a library's line further in.
    source: str | None = None
    library: str | None = None
    # Where it first showed, and what it has cost.
    step: int | None = None
    seconds: float | None = None
    bytes: int | None = None
    # The settings that fix it, if any do.
    toggles: dict[str, Any] = {}

    @classmethod
    def at(cls, place: Place | None, code: str, message: str, fix: str, **more: Any) -> Finding:
        where = (place.file, place.line, place.text or None, place.library) if place else ()
        if more.get("seconds") is not None:
            more["seconds"] = round(more["seconds"], 4)
        return cls(code, message, fix, *where, **more)

    @property
    def where(self) -> str:
        if not self.file:
            return ""
        if self.library and self.file.endswith(self.library.rpartition(":")[0]):
            return self.library
        return f"{self.file}, line {self.line}" + (f" (in {self.library})" if self.library else "")

    def __str__(self) -> str:
        place = f"\n  {self.where}: {self.source or ''}".rstrip(": ") if self.file else ""
        return f"{self.code}: {self.message}{place}\n  Fix: {self.fix}"


def clues(record: Record, *kinds: ClueKind) -> Iterator[Clue]:
    """One for each cause, however many ranks met it."""
    seen = set()
    for rank in record.ranks:
        for key, clue in rank.clues.items():
            if clue.kind in kinds and key not in seen:
                seen.add(key)
                yield clue


def place_of(record: Record, *kinds: ClueKind) -> Place | None:
    return next((clue.place for clue in clues(record, *kinds)), None)


def bucketing_fix(record: Record, otherwise: str) -> tuple[str, dict[str, Any]]:
    """The fix and its toggles."""
    return (
        (otherwise, {}) if record.manifest.settings.bucketing else ("Turn on bucketing.", {"bucketing": True})
    )
