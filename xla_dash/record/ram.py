"""Host RAM over a run: its curve, who held it, and its peak in each phase."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from xla_dash.record.columns import Column, Floats, Series
from xla_dash.record.part import Part
from xla_dash.record.rank import Rank
from xla_dash.record.schema import ACTIVITIES, Activity, HostMemory


def phases_at(ranks: Sequence[Rank], times: Floats) -> list[Activity]:
    highest = np.zeros(len(times))
    for rank in (rank for rank in ranks if len(rank.phases)):
        index = np.searchsorted(rank.phases.x.array, times, side="right") - 1
        highest = np.maximum(highest, np.where(index >= 0, rank.phases.y.array[index], 0))
    return [ACTIVITIES[int(code)] for code in highest]


class Ram:
    def __init__(self) -> None:
        # With several hosts, the fullest one: the limit is each host's own.
        self.bytes = Series()
        # The fullest of the samples that say who held what.
        self.fullest: HostMemory | None = None
        # Of each sample, the mapped files. Replicas share those.
        self.files = Column()
        self.by_phase: dict[Activity, int] = {}
        self._phased = 0
        self._by_part: dict[Part, int] = {}
        self._by_host: Counter[str] = Counter()

    def add(self, parts: Sequence[Part]) -> None:
        samples = sorted(((s, part) for part in parts for s in part.take_samples()), key=lambda s: s[0].time)
        latest = float(self.bytes.x.array[-1]) if len(self.bytes) else 0.0
        totals = []
        for sample, part in samples:
            host = part.keeper.host if part.keeper and len(parts) > 1 else ""
            self._by_host[host] += sample.bytes - self._by_part.get(part, 0)
            self._by_part[part] = sample.bytes
            totals.append(max(self._by_host.values()))
            if sample.holders and sample.bytes >= (self.fullest.bytes if self.fullest else 0):
                self.fullest = sample
        self.files.extend([sample.files for sample, _ in samples])
        self.bytes.extend([max(latest, sample.time) for sample, _ in samples], totals)

    def assign_phases(self, ranks: Sequence[Rank], until: float) -> None:
        """`until` lags the clock, so that the ranks have said what they were doing."""
        done, self._phased = self._phased, max(self._phased, int(np.searchsorted(self.bytes.x.array, until)))
        times, sizes = self.bytes.x.array[done : self._phased], self.bytes.y.array[done : self._phased]
        for phase, size in zip(phases_at(ranks, times) if len(times) else (), sizes.tolist(), strict=True):
            self.by_phase[phase] = max(self.by_phase.get(phase, 0), int(size))

    def at(self, times: Floats, column: Column | None = None) -> Floats:
        """The last sample before each of `times`."""
        sizes: Floats = (column or self.bytes.y).array.take(
            np.searchsorted(self.bytes.x.array, times) - 1, mode="clip"
        )
        return sizes
