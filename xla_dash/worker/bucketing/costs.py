"""What a compile and a step cost on this device, measured as the run goes."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from xla_dash.worker.bucketing.plan import Sizes

_FEWEST_TIMINGS = 3


class Clocks(NamedTuple):
    wall: float
    # This thread's CPU time, which is tracing. No bucket makes a step quicker than that.
    tracing: float
    compiling: float


class Costs:
    def __init__(self) -> None:
        self._compiles: list[float] = []
        self._steps: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=31))
        self._tracing: deque[float] = deque(maxlen=31)
        self._recent: deque[Sizes] = deque(maxlen=2)
        self._was_new = False
        self._clocks: Clocks | None = None

    def bucket_used(self, bucket: Sizes, is_new: bool, now: Clocks) -> None:
        """The time since the last call is the cost of the bucket used then."""
        if before := self._clocks:
            compiling = now.compiling - before.compiling
            if compiling and self._was_new:
                self._compiles.append(compiling)
            # The device runs a step behind, so only two of a kind in a row give a true figure.
            elif not compiling and len(self._recent) == 2 and self._recent[0] == self._recent[1]:
                self._steps[math.prod(self._recent[1])].append(now.wall - before.wall)
                self._tracing.append(now.tracing - before.tracing)
        self._recent.append(bucket)
        self._clocks, self._was_new = now, is_new

    @property
    def compile_seconds(self) -> float | None:
        return statistics.fmean(self._compiles) if self._compiles else None

    def curve(self) -> Curve | None:
        timed = sorted(
            (volume, statistics.median(t)) for volume, t in self._steps.items() if len(t) >= _FEWEST_TIMINGS
        )
        if not timed:
            return None
        volumes, seconds = zip(*timed, strict=True)
        floor = min(statistics.median(self._tracing), *seconds)
        return Curve([0, *volumes], np.maximum.accumulate([floor, *seconds]).tolist())


@dataclass(frozen=True)
class Curve:
    """Seconds a step against a bucket's volume."""

    volumes: list[int]
    seconds: list[float]

    def __call__(self, bucket: Sizes) -> float:
        volume = math.prod(bucket)
        slope = (self.seconds[-1] - self.seconds[0]) / self.volumes[-1]
        return float(np.interp(volume, self.volumes, self.seconds)) + slope * max(
            0, volume - self.volumes[-1]
        )
