"""The buckets that cost least, in compiles plus padded work, for a known mix of batches."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection

# A batch's (rows, length, ...), or a bucket's.
Sizes = tuple[int, ...]

# A bucket may hold this many times the largest real batch, which bounds the memory that padding adds.
MOST_GROWTH = 2.5


def round_up(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def next_edge(length: int) -> int:
    """Multiples of 8, further apart as they grow, so that there are few to choose among."""
    return round_up(length, max(8, power_of_two(length) // 16))


def covers(bucket: Sizes, sizes: Sizes) -> bool:
    return all(edge >= size for edge, size in zip(bucket, sizes, strict=True))


def cheapest(
    mix: Counter[Sizes],
    uses: float,
    compiled: Collection[Sizes],
    compile_seconds: float,
    seconds_for: Callable[[Sizes], float],
) -> list[Sizes]:
    """Buckets for `uses` batches in the proportions of `mix`. Those already `compiled` cost no compile."""
    groups: dict[int, tuple[Sizes, int]] = {}
    for sizes, count in mix.items():
        edges = (sizes[0], *map(next_edge, sizes[1:]))
        key = next_edge(sum(edges[1:]) or sizes[0])
        earlier, earlier_count = groups.get(key, (edges, 0))
        groups[key] = (tuple(map(max, earlier, edges)), earlier_count + count)
    ordered = [groups[key] for key in sorted(groups)]
    most_volume = MOST_GROWTH * max(map(math.prod, mix))
    uses_each = uses / mix.total()

    # best[n] is the cheapest way to cover the n shortest groups. Its last bucket covers a run of them.
    best: list[tuple[float, list[Sizes]]] = [(0.0, [])]
    for end in range(len(ordered)):
        options: list[tuple[float, list[Sizes]]] = []
        needed, covered = ordered[end][0], 0
        for start in range(end, -1, -1):
            needed, covered = tuple(map(max, needed, ordered[start][0])), covered + ordered[start][1]
            if options and math.prod(needed) > most_volume:
                break
            cost, buckets = best[start]
            free = [(0.0, bucket) for bucket in compiled if covers(bucket, needed)]
            for price, bucket in (*free, (compile_seconds, needed)):
                options.append((cost + price + uses_each * covered * seconds_for(bucket), [*buckets, bucket]))
        best.append(min(options))
    return list(dict.fromkeys(best[-1][1]))
