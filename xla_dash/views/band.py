"""Many ranks as a band from the lowest to the highest, and the few that stand out."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xla_dash.record.columns import Floats

MOST_LINES = 8
_MOST_OUTLIERS = 3
# A rank stands out if it is this many times further from the median than is usual.
_FAR = 4


class Band(NamedTuple):
    low: Floats
    median: Floats
    high: Floats
    outliers: dict[int, Floats]


def values_at(x: Floats, y: Floats, steps: Floats) -> Floats:
    if not len(x):
        return np.full(len(steps), np.nan)
    index = np.minimum(np.searchsorted(x, steps), len(x) - 1)
    return np.where(x[index] == steps, y[index], np.nan)


def summarise(rows: Sequence[Floats]) -> Band:
    """`rows` holds each rank's values at the same steps."""
    table = np.array(rows)
    with warnings.catch_warnings(action="ignore"):  # Of steps that no rank has a value for.
        median = np.nanmedian(table, axis=0)
        distances = np.nan_to_num(np.nanmean(np.abs(table - median), axis=1))
        furthest = np.argsort(-distances)[:_MOST_OUTLIERS].tolist()
        far = [rank for rank in furthest if distances[rank] > _FAR * np.median(distances)]
        rest = np.delete(table, far, axis=0)
        return Band(
            np.nanmin(rest, axis=0), median, np.nanmax(rest, axis=0), {rank: table[rank] for rank in far}
        )
