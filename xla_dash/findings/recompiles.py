"""Compiles beyond a run's warm-up."""

from __future__ import annotations

from collections.abc import Iterator

from xla_dash.findings.finding import Finding
from xla_dash.record.reader import Record
from xla_dash.record.schema import Compile
from xla_dash.units import format_seconds, format_shape

# A full batch and a short last one are ordinary; so are the few shapes of a bucketed run.
_ORDINARY_SHAPES = 2
_ORDINARY_BUCKETS = 8


def find_shape_change(record: Record) -> Iterator[Finding]:
    by_shape: dict[str, list[Compile]] = {}
    for event in record.ranks[0].compiles:
        if event.during == "training" and event.shapes:
            by_shape.setdefault(str(event.shapes), []).append(event)
    bucketing = record.manifest.settings.bucketing
    if len(by_shape) <= (_ORDINARY_BUCKETS if bucketing else _ORDINARY_SHAPES):
        return
    first, second, *_ = groups = list(by_shape.values())
    before, after = first[0].shapes, second[0].shapes
    name = next((name for name in after if name in before and before[name] != after[name]), None)
    if name is None:
        return
    seconds = sum(event.seconds for group in groups[1:] for event in group)
    yield Finding(
        "shape-change",
        f"Step {second[0].step} recompiled ({format_seconds(sum(event.seconds for event in second))}):"
        f" `{name}` went from {format_shape(before[name])} to {format_shape(after[name])}."
        f" {len(groups)} shapes so far, {seconds / record.seconds:.0%} of the run.",
        "Pad the batches to a few fixed sizes yourself." if bucketing else "Turn on bucketing.",
        seconds=round(seconds, 3),
    )
