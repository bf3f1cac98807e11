"""Pure functions from a run's record to what went wrong in it. All share one signature."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from xla_dash.findings import endings, losses, recompiles
from xla_dash.findings.finding import Finding
from xla_dash.record.reader import Record

FINDERS: list[Callable[[Record], Iterator[Finding]]] = [
    endings.find_memory_limit,
    losses.find_bad_loss,
    losses.find_unsharded_data,
    recompiles.find_shape_change,
]


def find_all(record: Record) -> list[Finding]:
    return [finding for finder in FINDERS for finding in finder(record)]
