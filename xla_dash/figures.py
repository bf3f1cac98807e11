"""A run's headline figures. Each costs the same however long the run is."""

from __future__ import annotations

import math

import msgspec
import numpy as np

from xla_dash import throughput
from xla_dash.record.columns import Floats
from xla_dash.record.reader import Record

_WINDOW = 512
_PACE_WINDOW = 20


class Figures(msgspec.Struct, frozen=True):
    """None stands for a figure that could not be measured."""

    steps: int
    total_steps: int | None
    seconds: float
    compiles: int | None
    compile_seconds: float | None
    cache_hits: int | None
    executions: int | None
    peak_host_bytes: int | None
    peak_device_bytes: int | None
    global_batch_size: int | None
    steady_step_seconds: float | None
    steady_samples_per_second: float | None
    steady_tokens_per_second: float | None
    final_loss: float | None


def measure(record: Record) -> Figures:
    first = record.ranks[0]
    watched = first.doing is not None
    totals = [total for total in (first.facts.total_steps, record.manifest.settings.steps) if total]
    device_peaks = [peak for rank in record.ranks if (peak := rank.device_bytes.peak)]
    batches = [_known(rank.samples.array[-_WINDOW:]) for rank in record.ranks]
    counted = all(map(len, batches))
    steady, tokens = throughput.steady_steps(record).seconds, _tokens_a_step(record)
    step_seconds = float(steady.mean()) or None if len(steady) else None
    return Figures(
        steps=first.steps,
        total_steps=min(totals, default=None),
        seconds=round(record.seconds, 3),
        compiles=len(first.compiles) if watched else None,
        compile_seconds=round(first.compile_seconds, 3) if watched else None,
        cache_hits=first.cache_hits if watched else None,
        executions=first.executions,
        peak_host_bytes=int(peak) if (peak := record.host_bytes.y.peak) else None,
        peak_device_bytes=int(max(device_peaks)) if device_peaks else None,
        global_batch_size=int(sum(_upper_median(batch) for batch in batches)) if counted else None,
        steady_step_seconds=step_seconds,
        steady_samples_per_second=float(sum(b.mean() for b in batches)) / step_seconds
        if counted and step_seconds
        else None,
        steady_tokens_per_second=tokens / step_seconds if tokens and step_seconds else None,
        final_loss=float(record.loss.y.array[-1]) if len(record.loss) else None,
    )


def _known(values: Floats) -> Floats:
    return values[~np.isnan(values)]


def _upper_median(values: Floats) -> float:
    return float(np.sort(values)[len(values) // 2])


def _tokens_a_step(record: Record) -> float | None:
    """Without padding, wherever a mask or the framework tells it from the text."""
    counts = [
        rank.real_tokens.y.array[-_WINDOW:] if len(rank.real_tokens) else _known(rank.tokens.array[-_WINDOW:])
        for rank in record.ranks
    ]
    return float(sum(count.mean() for count in counts)) if all(map(len, counts)) else None


def seconds_left(record: Record, total_steps: int) -> float | None:
    """At the recent pace, compiles included: a run that compiles at every step will go on doing so."""
    ends = record.ranks[0].time.array[-_PACE_WINDOW - 1 :]
    remaining = total_steps - record.ranks[0].steps
    if len(ends) < 3 or remaining <= 0:
        return None
    return remaining * float(ends[-1] - ends[0]) / (len(ends) - 1)


def finite_or_none(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
