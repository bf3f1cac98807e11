"""Foresees a DataLoader's batch sizes, where its rows can be looked at with no side effect."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import torch

from xla_dash.worker.bucketing.plan import Sizes

_MOST_ROWS = 20_000
_BATCHES = 1000
# The fields that set a source length and a target length.
_FIELDS = ("input_ids", "labels")


def _sample_rows(dataset: Any, rng: random.Random) -> Sequence[Any]:
    """Never through a user's __getitem__ or collator: either may draw from a generator of its own."""
    indices: Sequence[int] = range(len(dataset))
    if type(dataset) is torch.utils.data.Subset:
        dataset, indices = dataset.dataset, dataset.indices
    chosen = (
        indices
        if len(indices) <= _MOST_ROWS
        else [indices[i] for i in rng.sample(range(len(indices)), _MOST_ROWS)]
    )
    if type(dataset) in (list, tuple):
        return [dataset[index] for index in chosen]
    if type(dataset).__module__ == "datasets.arrow_dataset" and dataset.format["type"] != "custom":
        columns = [name for name in _FIELDS if name in dataset.column_names]
        table = dataset.with_format("arrow", columns=columns)[list(chosen)]
        lengths = [_arrow_lengths(table[name]) for name in columns]
        return [
            {name: range(n) for name, n in zip(columns, row, strict=True)}
            for row in zip(*lengths, strict=True)
        ]
    return []


def _arrow_lengths(column: Any) -> list[int]:
    is_list = hasattr(column.type, "value_type")
    return list(column.combine_chunks().value_lengths().to_pylist()) if is_list else [0] * len(column)


def _lengths(row: Any, axes: int) -> Sizes:
    if isinstance(row, Mapping):
        return tuple(len(row[name]) for name in _FIELDS[:axes])
    return (len(row[0] if isinstance(row, tuple) else row),)


def batch_sizes(loader: Any, first: Sizes) -> list[Sizes]:
    """Likely sizes of `loader`'s batches. None, unless they could include `first`, a real one."""
    if not isinstance(loader.dataset, Sized):
        return []
    rng = random.Random(0)
    try:
        rows = [_lengths(row, len(first) - 1) for row in _sample_rows(loader.dataset, rng)]
    except (KeyError, TypeError, IndexError):
        return []
    if not rows or len(rows[0]) != len(first) - 1:
        return []
    longest = tuple(map(max, zip(*rows, strict=True)))
    if any(size > most + 8 for size, most in zip(first[1:], longest, strict=True)):
        return []  # The collator does more than pad.
    drawn = (zip(*rng.choices(rows, k=first[0]), strict=True) for _ in range(_BATCHES))
    return [(first[0], *longest), *((first[0], *map(max, lengths)) for lengths in drawn)]
