from __future__ import annotations

import msgspec


class Finding(msgspec.Struct, frozen=True):
    code: str
    message: str
    fix: str
    file: str | None = None
    line: int | None = None
    # The time that it cost.
    seconds: float | None = None

    def __str__(self) -> str:
        place = f" ({self.file}, line {self.line})" if self.file else ""
        return f"{self.code}: {self.message}{place} {self.fix}"
