"""Chooses padded sizes: ahead of time where the batches are known, else from those seen so far."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

Sizes = tuple[int, ...]

_HEADROOM = 1.4
# A bucket may hold this many times the largest real batch, which bounds the memory that padding adds.
_MOST_GROWTH = 2.5
# A tighter bucket is opened once the padding that it would have spared adds up to this many whole steps.
_COMPILE_COST_IN_STEPS = 60


def round_up(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def with_headroom(length: int) -> int:
    edge = round_up(length * _HEADROOM, 8)
    # Long inputs are usually truncated at a power of two, which is also the model's limit.
    return min(edge, power_of_two(length)) if length > 96 else edge


def plan(batches: Sequence[tuple[int, int]], uses: int, longest: int) -> list[Sizes]:
    """The (rows, length) buckets that cost least in compiles plus padded work over `uses` such batches."""
    rows: dict[int, int] = {}
    counts: Counter[int] = Counter()
    for batch_rows, length in batches:
        edge = max(length, min(round_up(length, 8), longest))
        rows[edge] = max(rows.get(edge, 0), batch_rows)
        counts[edge] += 1
    edges = sorted(rows)
    volumes = [batch_rows * length for batch_rows, length in batches]
    most_volume = _MOST_GROWTH * max(volumes)
    compile_cost = _COMPILE_COST_IN_STEPS * sum(volumes) / len(volumes)

    # best[n] is the cheapest way to cover the n shortest edges; its last bucket covers a run of them.
    best: list[tuple[float, list[Sizes]]] = [(0.0, [])]
    for end, edge in enumerate(edges):
        options: list[tuple[float, list[Sizes]]] = []
        most_rows = covered = 0
        for start in range(end, -1, -1):
            most_rows, covered = max(most_rows, rows[edges[start]]), covered + counts[edges[start]]
            if options and most_rows * edge > most_volume:
                break
            work = most_rows * edge * uses * covered / len(batches)
            options.append((best[start][0] + compile_cost + work, [*best[start][1], (most_rows, edge)]))
        best.append(min(options))
    return best[-1][1]


class Planner:
    """Sizes are (rows, length, ...). It uses no clock, so a seeded run repeats exactly."""

    def __init__(self) -> None:
        self._buckets: list[Sizes] = []
        self._largest = 0
        self._row_counts: set[int] = set()
        self._spared: Counter[Sizes] = Counter()

    def propose(self, sizes: Sizes, free: tuple[bool, ...]) -> Sizes:
        """Edges for a batch. Axes that are not `free` keep their size."""
        self._largest = max(self._largest, math.prod(sizes))
        self._row_counts.add(sizes[0])
        fitting = [bucket for bucket in self._buckets if _fits(sizes, bucket, free)]
        if not fitting:
            return self._new_bucket(sizes, free)
        best = min(fitting, key=math.prod)
        tight = _where(free, (best[0], *(max(8, power_of_two(length)) for length in sizes[1:])), sizes)
        tight = tuple(map(min, tight, best))
        self._spared[tight] += round(100 * (1 - math.prod(tight) / math.prod(best)))
        return tight if self._spared[tight] > 100 * _COMPILE_COST_IN_STEPS else best

    def accept(self, edges: Sizes) -> None:
        if edges not in self._buckets:
            self._buckets.append(edges)

    def _new_bucket(self, sizes: Sizes, free: tuple[bool, ...]) -> Sizes:
        # Two or three row counts are a batch size and its remainders; more is batching by tokens.
        rows = power_of_two(sizes[0]) if len(self._row_counts) > 3 else sizes[0]
        tight = _where(free, (rows, *map(with_headroom, sizes[1:])), sizes)
        # An axis that still fits its widest edge keeps that edge, so that one bucket covers all before it.
        widest = [max(edges) for edges in zip(sizes, *self._buckets, strict=True)]
        kept = [any(bucket[axis] >= size for bucket in self._buckets) for axis, size in enumerate(sizes)]
        roomy = _where(free, _where(tuple(kept), tuple(widest), tight), sizes)
        return roomy if math.prod(roomy) <= _MOST_GROWTH * self._largest else tight


def _where(chosen: tuple[bool, ...], then: Sizes, otherwise: Sizes) -> Sizes:
    return tuple(a if take else b for take, a, b in zip(chosen, then, otherwise, strict=True))


def _fits(sizes: Sizes, bucket: Sizes, free: tuple[bool, ...]) -> bool:
    return all(
        edge >= size if may else edge == size for size, edge, may in zip(sizes, bucket, free, strict=True)
    )
