"""Replicas that wait for each other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from xla_dash.findings.finding import Finding
from xla_dash.record.rank import Rank
from xla_dash.record.reader import Record
from xla_dash.record.schema import Place, Waiting

# A rank that is idle outside the device's calls may only be slow: it might be downloading.
_PATIENCE_SECONDS = 30
_MOST_NAMED = 4
_FIX = (
    "Every rank must make the same collectives, and read the same device tensors, in the same order."
    " Move this line out of its `if`, and give all ranks equally many batches."
)


def _has_finished(rank: Rank) -> bool:
    return rank.facts.executions is not None and rank.failure is None


def _stuck(rank: Rank) -> Waiting | None:
    """On the CPU device, a collective fails when its partner has gone. Elsewhere it waits for ever."""
    failure = rank.failure
    if failure and failure.in_collective and failure.file and failure.line:
        return Waiting(
            failure.time, rank.steps, Place(failure.file, failure.line, failure.source), "a collective"
        )
    return None if _has_finished(rank) else rank.waiting


def _patience(rank: Rank, wait: Waiting) -> float:
    """Ranks also idle at different lines while the device runs a long step."""
    steps = np.diff(rank.time.array[-9:])
    return max(0 if wait.call else _PATIENCE_SECONDS, 3 * float(np.median(steps)) if len(steps) else 0)


def _name(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else ""
    return f"{'Ranks' if len(ranks) > 1 else 'Rank'} {', '.join(map(str, ranks[:_MOST_NAMED]))}{more}"


def find_rank_hang(record: Record) -> Iterator[Finding]:
    groups: dict[tuple[Place | None, int], list[int]] = defaultdict(list)
    waits: dict[int, Waiting] = {}
    for number, rank in enumerate(record.ranks):
        if wait := _stuck(rank):
            if not rank.failure and record.seconds - wait.time < _patience(rank, wait):
                return
            waits[number] = wait
        elif not _has_finished(rank):
            return  # Still at work, perhaps compiling.
        groups[wait.place if wait else None, rank.steps].append(number)
    if len(groups) < 2 or not any(wait.call for wait in waits.values()):
        return
    sentences = []
    for (place, steps), numbers in list(groups.items())[:_MOST_NAMED]:
        call = waits[numbers[0]].call if place else None
        state = f"waiting{f' in {call}' if call else ''} at {place} (`{place.text}`)" if place else "finished"
        sentences.append(f"{_name(numbers)}: {state}, after step {steps}.")
    # The odd one out: the smallest group, and among equals the one that is behind or at a barrier.
    odd = min(
        (key for key in groups if key[0] and waits[groups[key][0]].call),
        key=lambda key: (len(groups[key]), key[1], "reduce" in str(waits[groups[key][0]].call)),
    )
    yield Finding.at(
        odd[0], "rank-hang", f"The ranks are out of step. {' '.join(sentences)}", _FIX, step=odd[1] or None
    )
