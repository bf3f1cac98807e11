"""A run's headline figures. Each costs the same however long the run is."""

from __future__ import annotations

import math

import msgspec
import numpy as np

from xla_dash.record.columns import Floats
from xla_dash.record.reader import Record

_STEADY_WINDOW = 512
_PACE_WINDOW = 20
# A step this many times longer than the median held an evaluation or a checkpoint.
_OUTLIER = 10


class Figures(msgspec.Struct, frozen=True):
    """None stands for a figure that could not be measured."""

    steps: int
    total_steps: int | None
    seconds: float
    compiles: int | None
    compile_seconds: float | None
    executions: int | None
    peak_host_bytes: int | None
    peak_device_bytes: int | None
    global_batch_size: int | None
    steady_step_seconds: float | None
    steady_samples_per_second: float | None
    final_loss: float | None


def measure(record: Record) -> Figures:
    first = record.ranks[0]
    watched = first.doing is not None
    totals = [total for total in (first.facts.total_steps, record.manifest.settings.steps) if total]
    device_peaks = [peak for rank in record.ranks if (peak := rank.device_bytes.peak)]
    batches = [_known(rank.samples.array[-_STEADY_WINDOW:]) for rank in record.ranks]
    counted = all(map(len, batches))
    step_seconds = _steady_step_seconds(record)
    return Figures(
        steps=first.steps,
        total_steps=min(totals, default=None),
        seconds=round(record.seconds, 3),
        compiles=len(first.compiles) if watched else None,
        compile_seconds=round(first.compile_seconds, 3) if watched else None,
        executions=first.executions,
        peak_host_bytes=int(peak) if (peak := record.host_bytes.y.peak) else None,
        peak_device_bytes=int(max(device_peaks)) if device_peaks else None,
        global_batch_size=int(sum(_upper_median(batch) for batch in batches)) if counted else None,
        steady_step_seconds=step_seconds,
        steady_samples_per_second=float(sum(b.mean() for b in batches)) / step_seconds
        if counted and step_seconds
        else None,
        final_loss=float(record.loss.y.array[-1]) if len(record.loss) else None,
    )


def _known(values: Floats) -> Floats:
    return values[~np.isnan(values)]


def _upper_median(values: Floats) -> float:
    return float(np.sort(values)[len(values) // 2])


def _steady_step_seconds(record: Record) -> float | None:
    """The mean of the latest steps in which nothing was compiled."""
    first = record.ranks[0]
    ends = first.time.array[-_STEADY_WINDOW - 1 :]
    compiled = np.searchsorted(np.sort([event.time for event in first.compiles[-4 * _STEADY_WINDOW :]]), ends)
    durations = np.diff(ends)[np.diff(compiled) == 0]
    if not len(durations):
        return None
    return float(durations[durations <= _OUTLIER * np.median(durations)].mean()) or None


def seconds_left(record: Record, total_steps: int) -> float | None:
    """At the recent pace, compiles included: a run that compiles at every step will go on doing so."""
    ends = record.ranks[0].time.array[-_PACE_WINDOW - 1 :]
    remaining = total_steps - record.ranks[0].steps
    if len(ends) < 3 or remaining <= 0:
        return None
    return remaining * float(ends[-1] - ends[0]) / (len(ends) - 1)


def finite_or_none(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
