"""A run's steady speed, and whether two runs differ in it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from xla_dash.record.columns import Floats
from xla_dash.record.reader import Record

# Of the latest steps, so that the cost does not grow with the run.
WINDOW = 4096
# A step this many times longer than the median held an evaluation or a checkpoint.
_OUTLIER = 10
_BLOCKS = 16
_FEWEST_BLOCKS, _SHORTEST_BLOCK = 4, 2
# Two runs differ by about this much in ways that neither shows, such as a machine's other load.
RUN_TO_RUN = 0.07
# The standard error of the least of 4 to 16 normal values, over the median gap between two of them.
_ERROR_OF_LEAST = 0.65


@dataclass(frozen=True)
class Steady:
    """Steps in which nothing was compiled, traced, evaluated or saved."""

    numbers: np.typing.NDArray[np.intp]
    seconds: Floats


def steady_steps(record: Record) -> Steady:
    first = record.ranks[0]
    ends = first.time.array[-WINDOW - 1 :]
    numbers = np.arange(first.steps - len(ends) + 2, first.steps + 1)
    compiles = [event.time for event in (*first.compiles[-WINDOW:], *first.cached[-WINDOW:])]
    kept = (np.diff(np.searchsorted(np.sort(compiles), ends)) == 0) & ~np.isin(numbers, first.traced_steps)
    if not kept.any():  # A short run may have been traced throughout.
        kept = np.diff(np.searchsorted(np.sort(compiles), ends)) == 0
    seconds = np.diff(ends)
    if kept.any():
        kept &= seconds <= _OUTLIER * np.median(seconds[kept])
    return Steady(numbers[kept], seconds[kept])


@dataclass(frozen=True)
class Ratio:
    """How many times longer the second of two things takes. `margin` is a 95% interval of its logarithm."""

    value: float
    margin: float

    @property
    def is_clear(self) -> bool:
        return abs(math.log(self.value)) > self.margin

    def describe(self, shorter: str, longer: str) -> str:
        if not self.is_clear:
            return f"no clear difference (±{math.expm1(self.margin):.0%})"
        times, word = (self.value, longer) if self.value > 1 else (1 / self.value, shorter)
        digits = 2 if times < 2 else 1
        return f"{times:.{digits}f}× {word} (±{math.expm1(self.margin):.0%})"


def _log_costs(record: Record, by_samples: bool) -> Floats:
    """Seconds a sample, in consecutive blocks of steps. Neighbouring steps are too alike to count alone."""
    steady = steady_steps(record)
    blocks = min(_BLOCKS, len(steady.seconds) // _SHORTEST_BLOCK)
    if blocks < _FEWEST_BLOCKS:
        return np.empty(0)
    work = np.ones(len(steady.numbers))
    if by_samples:
        work = np.nan_to_num(record.ranks[0].samples.array[steady.numbers - 1]) * len(record.ranks)
    starts = np.linspace(0, len(work), blocks, endpoint=False).astype(int)
    seconds, done = np.add.reduceat(steady.seconds, starts), np.add.reduceat(work, starts)
    usable = (seconds > 0) & (done > 0)
    costs: Floats = np.log(seconds[usable] / done[usable])
    return costs


def steady_ratio(baseline: Record, other: Record) -> Ratio | None:
    by_samples = all(record.ranks[0].samples.peak for record in (baseline, other))
    costs = [_log_costs(record, by_samples) for record in (baseline, other)]
    fewest = min(map(len, costs))
    if fewest < _FEWEST_BLOCKS:
        return None
    # Each run's quickest block: on a shared machine, other work slows stretches of a run and speeds up none.
    quickest = [float(blocks.min()) for blocks in costs]
    # Noise is judged between neighbouring blocks, which such a stretch slows alike.
    errors = [_ERROR_OF_LEAST * float(np.median(np.abs(np.diff(blocks)))) for blocks in costs]
    student = 1.96 + 2.4 / (fewest - 1) + 4 / (fewest - 1) ** 2
    return Ratio(math.exp(quickest[1] - quickest[0]), math.hypot(student * math.hypot(*errors), RUN_TO_RUN))
