"""Losses that are not numbers."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from xla_dash.findings.finding import Finding
from xla_dash.record.reader import Record


def find_bad_loss(record: Record) -> Iterator[Finding]:
    index = record.loss.y.first_non_finite
    if index is not None:
        kind = "NaN" if np.isnan(record.loss.y.array[index]) else "infinite"
        yield Finding(
            "bad-loss",
            f"The loss was {kind} at step {record.loss.x.array[index]:.0f}.",
            "Lower the learning rate, or look in that step's batch for rows that are all padding.",
        )
