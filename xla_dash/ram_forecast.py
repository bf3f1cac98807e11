"""Foresees a run's peak host RAM under other settings, from the record of an earlier run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from xla_dash.record.ram import phases_at
from xla_dash.record.reader import Record
from xla_dash.record.schema import KERNEL, Activity
from xla_dash.settings import Settings
from xla_dash.units import format_bytes

_TOGETHER: tuple[Activity, ...] = ("training", "evaluating", "compiling")
_GRAPHS_WHEN_BUCKETED = 3


@dataclass(frozen=True)
class Forecast:
    bytes: int
    # What the run may use: the limit, less the kernel's share of it.
    room: int
    # The earlier run did not get to its end, or did without the graphs that this one will compile.
    at_least: bool

    @property
    def fits(self) -> bool:
        return self.bytes <= self.room


def held_by_graphs(record: Record, first: int, last: int) -> float:
    """The host RAM gained in those steps after `first`, up to `last`, that compiled."""
    rank = record.ranks[0]
    steps = np.unique([event.step for event in rank.compiles if first < event.step <= last]).astype(int)
    if not len(steps) or not len(record.host_bytes):
        return 0.0
    gains = record.ram.at(rank.time.array[steps - 1]) - record.ram.at(rank.time.array[steps - 2])
    return max(0.0, float(gains.sum()))


def _replicas(settings: Settings) -> int:
    return settings.nprocs if isinstance(settings.nprocs, int) else 1


def _after_loading(record: Record) -> tuple[float, float] | None:
    """The least that was held between loading and the first step's end, and the most from that moment on.

    A move to the device goes on in the background for a while, so the first samples are still its own.
    """
    rank, times, sizes = record.ranks[0], record.host_bytes.x.array, record.host_bytes.y.array
    end = int(np.searchsorted(times, rank.time.array[0])) if rank.steps else 0
    apart = [at for at, phase in enumerate(phases_at(record.ranks, times[:end])) if phase not in _TOGETHER]
    if not apart or (start := apart[-1] + 1) == end:
        return None
    settled = start + int(sizes[start:end].argmin())
    return float(sizes[settled]), float(sizes[settled:].max())


def forecast(record: Record, settings: Settings) -> Forecast | None:
    """Imports, notebook data and mapped files are held once. All else is held by each replica."""
    fullest, earlier, rank = record.ram.fullest, record.manifest.settings, record.ranks[0]
    peak = record.host_bytes.y.peak
    if peak is None or record.end is None:
        return None
    before, after = _replicas(earlier), _replicas(settings)
    moments = np.array([rank.began, rank.time.array[-1] if rank.steps else record.seconds])
    files_added = max(0, float(np.diff(record.ram.at(moments, record.ram.files))[0]))
    shared = float(record.ram.at(moments)[0]) + files_added if rank.began else 0.0
    together = max((record.ram.by_phase.get(phase, 0) for phase in _TOGETHER), default=0) or peak
    settled, later = _after_loading(record) or (together, together)
    together = min(together, later)
    shared = min(shared, together)
    each = new_each = (together - shared) / before
    if settings.bucketing and not earlier.bucketing and len(rank.compiles) > _GRAPHS_WHEN_BUCKETED:
        spared = 1 - _GRAPHS_WHEN_BUCKETED / len(rank.compiles)
        new_each -= min(each, spared * held_by_graphs(record, 1, rank.steps) / before)
    if record.manifest.device == "CPU" and settings.bf16_weights != earlier.bf16_weights:
        # That device's weights, gradients and optimizer state are host RAM.
        on_device = min(each, max(rank.device_bytes.peak or 0, rank.facts.weight_bytes or 0))
        new_each += -on_device / 2 if settings.bf16_weights else on_device
    # Replicas take turns to load and move, while the others hold little more than their weights.
    waiting = min(new_each, max(0, settled - shared) / before)
    loading = max(record.ram.by_phase.get(phase, 0) for phase in ("loading", "moving"))
    in_turns = loading + (after - before) * waiting
    # One replica saves, so what that adds is added once.
    total = max(in_turns, shared + after * new_each + (0 if loading >= peak else max(0, peak - together)))
    kernel = fullest.holders.get(KERNEL, 0) if fullest and not earlier.memory_limit else 0
    partial = record.status != "finished" or (earlier.steps is not None and settings.steps is None)
    return Forecast(
        int(total),
        settings.memory_limit or record.manifest.host_limit_bytes - kernel,
        at_least=partial or (earlier.bucketing and not settings.bucketing),
    )


def best_basis(records: Iterable[Record], settings: Settings) -> Record | None:
    """The latest of the runs that are most like `settings`."""

    def likeness(record: Record) -> tuple[bool, ...]:
        earlier = record.manifest.settings
        return (
            record.status == "finished",
            earlier.bucketing == settings.bucketing,
            earlier.bf16_weights == settings.bf16_weights,
            _replicas(earlier) == _replicas(settings),
            _replicas(earlier) > 1,
        )

    usable = [record for record in records if record.end and not record.manifest.settings.precompile]
    return max(reversed(usable), key=likeness, default=None)


def advise(records: Sequence[Record], settings: Settings, replica_counts: Sequence[int]) -> str:
    """A sentence for beside the Run button."""
    basis = best_basis(records, settings)
    found = forecast(basis, settings) if basis else None
    if basis is None or found is None:
        return ""
    size = f"{'at least' if found.at_least else 'about'} {format_bytes(found.bytes)}"
    if found.fits:
        return f"Host RAM forecast: {size} of {format_bytes(found.room)}"
    too_much = f"Host RAM forecast: {size}, more than the {format_bytes(found.room)} there is."
    fewer = [replace(settings, nprocs=n) for n in reversed(replica_counts) if n < _replicas(settings)]
    for other in (replace(settings, bucketing=True), *fewer):
        if (smaller := forecast(basis, other)) and smaller.fits:
            change = "bucketing" if other.nprocs == settings.nprocs else f"nprocs {other.nprocs}"
            return f"{too_much} With {change} it would fit."
    return too_much


def smaller_settings(record: Record, phase: Activity) -> dict[str, Any]:
    """For a run that ran out. Its true need is unknown, so these save all that they can."""
    earlier, rank = record.manifest.settings, record.ranks[0]
    toggles: dict[str, Any] = {"nprocs": 1} if _replicas(earlier) > 1 and not record.manifest.launch else {}
    if not earlier.bucketing and len({str(event.shapes) for event in rank.compiles}) > _GRAPHS_WHEN_BUCKETED:
        toggles["bucketing"] = True
    weights = rank.facts.weight_bytes or 0
    is_weights = phase == "moving" or (
        record.manifest.device == "CPU" and weights > 0.1 * record.manifest.host_limit_bytes
    )
    # Last, since it changes the result.
    if not toggles and is_weights and not earlier.bf16_weights:
        toggles = {"bf16": True, "bf16_weights": True}
    return toggles
