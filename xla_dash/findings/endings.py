"""Why a run ended badly."""

from __future__ import annotations

from collections.abc import Iterator

from xla_dash.findings.finding import Finding
from xla_dash.record.reader import Record


def find_memory_limit(record: Record) -> Iterator[Finding]:
    if not (record.end and record.end.over_memory_limit):
        return
    settings, doing = record.manifest.settings, record.ranks[0].doing
    fixes = ["fewer replicas"] if settings.nprocs != 1 else []
    if not settings.bucketing and len(record.ranks[0].compiles) > 5:
        fixes.append("bucketing, since every compiled graph stays in RAM")
    yield Finding(
        "host-oom",
        f"{record.end.reason} It was {doing.activity if doing else 'importing'}.",
        f"Try {', or '.join([*fixes, 'a higher --memory-limit'])}.",
    )
