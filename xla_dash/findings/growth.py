"""Host RAM that keeps rising."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from xla_dash.findings.finding import Finding, bucketing_fix, clues, place_of
from xla_dash.findings.recompiles import find_shape_change
from xla_dash.ram_forecast import held_by_graphs
from xla_dash.record.reader import Record
from xla_dash.record.schema import KERNEL
from xla_dash.units import counted, format_bytes

_LEAST_BYTES = 128 * 2**20
_WARM_UP_STEPS = 3
# Each third of the steps must have this share of the growth, or it is a jump and not a trend.
_LEAST_A_THIRD = 0.12
# So few graphs are a run's buckets and its evaluation.
_ORDINARY_GRAPHS = 8


def find_host_ram_growth(record: Record) -> Iterator[Finding]:
    last = record.ranks[0].steps
    if len(record.host_bytes) < 4:
        return
    # The shorter stretch catches a leak that began late.
    for first in (max(_WARM_UP_STEPS, last // 8), 3 * last // 4):
        if last - first >= 6 and (finding := _growth_between(record, first, last)):
            yield finding
            return


def _growth_between(record: Record, first: int, last: int) -> Finding | None:
    rank = record.ranks[0]
    held = record.ram.at(rank.time.array[np.linspace(first, last, 4).astype(int) - 1])
    grown = float(held[-1] - held[0])
    if grown < _LEAST_BYTES or np.diff(held).min() < _LEAST_A_THIRD * grown:
        return None
    graphs = sum(first < event.step <= last for event in rank.compiles)
    share = min(1, held_by_graphs(record, first, last) / grown)
    if share > 0.5 and graphs <= _ORDINARY_GRAPHS:
        return None
    rate, fullest = grown / (last - first), record.ram.fullest
    kernel = fullest.holders.get(KERNEL, 0) if fullest and not record.manifest.settings.memory_limit else 0
    left = max(0, int((record.manifest.host_limit_bytes - kernel - held[-1]) / rate))
    toggles: dict[str, object] = {}
    if share > 0.5:
        place, blame = (
            place_of(record, "batch-shape", "inner-shape", "argument", "branch"),
            f"{share:.0%} of it is {counted(graphs, 'compiled graph')}",
        )
        fix = "Stop the recompiles: every graph stays in RAM."
        fix, toggles = bucketing_fix(record, fix) if any(find_shape_change(record)) else (fix, {})
    else:
        place, blame = place_of(record, "retained"), f"Compiled graphs are {share:.0%} of it"
        fix = "Let go of what each step makes: keep numbers, not tensors, batches or outputs."
        if not any(clues(record, "retained")) and fullest and fullest.holders.get("data loaders", 0) > grown:
            fix = "Data loader workers copy the Python objects that they touch. Keep the data in arrays."
    return Finding.at(
        place,
        "host-ram-growth",
        f"Host RAM grows by {format_bytes(rate)} a step, {format_bytes(grown)} since step {first}. {blame}."
        f" At this rate it reaches the limit of {format_bytes(record.manifest.host_limit_bytes)} in"
        f" {counted(left, 'step')}.",
        fix,
        step=first,
        bytes=int(grown),
        toggles=toggles,
    )
