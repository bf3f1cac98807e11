"""Picks the points of a long series that a plot can show, at a cost that does not grow with it."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from xla_dash.record.columns import Floats

Indices = NDArray[np.intp]
BINS = 400


def extremes(values: Floats, indices: Indices, width: int) -> Indices:
    """Of `indices`, the lowest and highest in each bin of `width`, so that a one-step spike survives."""
    if not len(indices):
        return indices
    chosen = values[indices]
    chosen[np.isnan(chosen)] = np.inf  # A NaN must survive too, as a gap.
    starts = np.flatnonzero(np.diff(indices // width, prepend=-1))
    sizes = np.diff(starts, append=len(indices))
    kept = [np.array([0, len(indices) - 1])]
    for extreme in (np.minimum, np.maximum):
        hits = np.flatnonzero(chosen == np.repeat(extreme.reduceat(chosen, starts), sizes))
        kept.append(hits[np.searchsorted(hits, starts)])
    return np.unique(indices[np.concatenate(kept)])


def bin_width(count: int) -> int:
    """A power of two, so that each bin is a union of earlier ones and needs only their extremes."""
    return 1 << (count // BINS).bit_length()


class Thinner:
    def __init__(self) -> None:
        self._kept: Indices = np.empty(0, dtype=np.intp)
        self._seen = 0

    def indices(self, values: Floats) -> Indices:
        if len(values) > self._seen:
            self._kept = np.concatenate([self._kept, np.arange(self._seen, len(values))])
            self._seen = len(values)
            if self._seen > 2 * BINS:
                self._kept = extremes(values, self._kept, bin_width(self._seen))
        return self._kept
