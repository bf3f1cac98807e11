"""Finds the line whose allocations outlive their steps."""

from __future__ import annotations

import tracemalloc
from collections import Counter

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from xla_dash import places
from xla_dash.places import Site

_LEAST_BYTES = 2**16
_FRAMES = 12


class Retention:
    """tracemalloc sees Python's and NumPy's allocations. It does not see a tensor's."""

    def __init__(self) -> None:
        self._storages: dict[StorageWeakRef, tuple[Site, int]] = {}
        self._tallies: list[Counter[Site]] = []
        self._traces_python = not tracemalloc.is_tracing()
        if self._traces_python:
            tracemalloc.start(_FRAMES)

    def saw(self, tensor: torch.Tensor, site: Site) -> None:
        if tensor.is_cpu and tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            if storage.nbytes() >= _LEAST_BYTES:
                self._storages.setdefault(StorageWeakRef(storage), (site, storage.nbytes()))

    def step_ended(self) -> None:
        alive: Counter[Site] = Counter()
        for reference, (site, size) in self._storages.items():
            alive[site] += 0 if reference.expired() else size
        for kept in tracemalloc.take_snapshot().statistics("traceback") if self._traces_python else ():
            frames = [(frame.filename, frame.lineno) for frame in reversed(kept.traceback)]
            if not any("/worker/inquiry/" in file for file, _ in frames[:3]):
                alive[places.site_of(frames)] += kept.size
        self._tallies.append(alive)

    def close(self) -> Site | None:
        if self._traces_python:
            tracemalloc.stop()
        if len(self._tallies) < 2:
            return None
        grown = (self._tallies[-1] - self._tallies[0]).most_common(1)
        return grown[0][0] if grown and grown[0][1] >= _LEAST_BYTES else None
