"""Picks each batch's bucket, and revises the plan as it learns the data and the device."""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

import msgspec

from xla_dash.record.schema import Plan
from xla_dash.worker.bucketing.costs import Clocks, Costs
from xla_dash.worker.bucketing.plan import MOST_GROWTH, Sizes, cheapest, covers, next_edge, power_of_two

if TYPE_CHECKING:
    from xla_dash.worker.session import Session

_HEADROOM = 1.4
_FIRST_REVISION = 6
# Timings are noisy, so a further bucket must promise this much more than its compile costs.
_CAUTION = 1.25


class Surroundings(Protocol):
    """What a planner needs of its run."""

    given_edges: tuple[int, ...]
    least_compile_seconds: float
    # Precompiling: each bucket is wanted soon, and nothing can be timed.
    visits_all: bool

    def clocks(self) -> Clocks: ...

    def calls_left(self, calls_so_far: int) -> float | None: ...

    def agree(self, buckets: list[Sizes]) -> list[Sizes]: ...

    def publish(self, plan: Plan) -> None: ...


class InSession:
    def __init__(self, session: Session, training: bool) -> None:
        self._session, self._training = session, training
        self.given_edges = session.settings.buckets
        self.least_compile_seconds = session.job.device.least_compile_seconds
        self.visits_all = session.settings.precompile

    def clocks(self) -> Clocks:
        return Clocks(time.perf_counter(), time.thread_time(), self._session.probe.compile_seconds)

    def calls_left(self, calls_so_far: int) -> float | None:
        probe, trial = self._session.probe, self._session.settings.steps
        total = min(filter(None, (probe.total_steps, trial)), default=None)
        if not self._training or total is None:
            return None
        return (total - probe.updates) * max(1.0, calls_so_far / max(probe.updates, 1))

    def agree(self, buckets: list[Sizes]) -> list[Sizes]:
        """A host's ranks follow its first one's plan. It travels by file: a collective would be a graph."""
        import torch_xla.runtime as xr

        job = self._session.job
        if job.nprocs == 1:
            return buckets
        path = job.scratch / f"buckets-{self._training}-{len(buckets[0])}.json"
        if xr.local_ordinal() == 0:
            path.with_suffix(".new").write_bytes(msgspec.json.encode(buckets))
            path.with_suffix(".new").rename(path)
            return buckets
        return msgspec.json.decode(path.read_bytes(), type=list[Sizes]) if path.exists() else []

    def publish(self, plan: Plan) -> None:
        if self._training and self._session.rank == 0:
            self._session.recorder.write(plan)


def with_headroom(length: int) -> int:
    edge = next_edge(math.ceil(length * _HEADROOM))
    # Long inputs are usually truncated at a power of two, which is also the model's limit.
    return min(edge, power_of_two(length)) if length > 96 else edge


class Planner:
    def __init__(self, surroundings: Surroundings) -> None:
        self._run = surroundings
        self._costs = Costs()
        self._forecast: Counter[Sizes] = Counter()
        self._forecast_calls = 0
        self._seen: Counter[Sizes] = Counter()
        self._used: Counter[Sizes] = Counter()
        self._planned: list[Sizes] = []
        self._most_rows: dict[int, int] = {}
        self._largest = self._calls = 0
        self._revise_at = _FIRST_REVISION

    def expect(self, batches: Iterable[Sizes], calls: int) -> None:
        """A sample of the batches to come, and at least how many there will be."""
        self._forecast, self._forecast_calls = Counter(batches), calls
        for sizes in self._forecast:
            self._learn(sizes)
        if self._forecast:
            # Until something has been measured: as few buckets as will do, and of those the smallest.
            self._planned = cheapest(self._forecast, 1, (), 1e18, math.prod)

    def propose(self, sizes: Sizes, free: tuple[bool, ...]) -> Sizes:
        """Edges for a batch. Axes that are not `free` keep their size."""
        if self._calls >= self._revise_at and not self._run.visits_all:
            self._revise()
        given = [edge for edge in self._run.given_edges if edge >= max(sizes[1:], default=0)]
        if given:
            options = ([edge for edge in self._run.given_edges if edge >= size] for size in sizes[1:])
            lengths = itertools.islice(itertools.product(*options), None if self._run.visits_all else 1)
            return self._pick(
                [_where(free, (self._rows_for(sizes, free, max(e, default=0)), *e), sizes) for e in lengths]
            )
        # A plan made for all axes still serves where one of them turns out not to be free.
        candidates = [*self._used, *(_where(free, bucket, sizes) for bucket in self._planned)]
        fitting = [b for b in candidates if covers(b, sizes) and _where(free, b, sizes) == b]
        return self._pick(fitting) if fitting else self._unplanned(sizes, free)

    def _pick(self, fitting: list[Sizes]) -> Sizes:
        # Twice each when precompiling, since a run's first step has a graph of its own.
        return min(fitting, key=lambda b: (self._run.visits_all and self._used[b] >= 2, math.prod(b)))

    def accept(self, sizes: Sizes, edges: Sizes) -> None:
        """The batch of `sizes` is about to run, padded to `edges`."""
        self._costs.bucket_used(edges, edges not in self._used, self._run.clocks())
        self._seen[sizes] += 1
        self._learn(sizes)
        self._used[edges] += 1
        self._calls += 1

    def _learn(self, sizes: Sizes) -> None:
        length = max(sizes[1:], default=0)
        self._most_rows[length] = max(self._most_rows.get(length, 0), sizes[0])
        self._largest = max(self._largest, math.prod(sizes))

    def _rows_for(self, sizes: Sizes, free: tuple[bool, ...], edge: int) -> int:
        most = max([sizes[0], *(rows for length, rows in self._most_rows.items() if length <= edge)])
        largest = max(math.prod(sizes), self._largest)
        return most if free[0] and most * edge <= MOST_GROWTH * largest else sizes[0]

    def _unplanned(self, sizes: Sizes, free: tuple[bool, ...]) -> Sizes:
        # Two or three row counts are a batch size and its remainders; more is batching by tokens.
        by_tokens = len({other[0] for other in self._seen}) > 3
        tight = _where(
            free, (power_of_two(sizes[0]) if by_tokens else sizes[0], *map(with_headroom, sizes[1:])), sizes
        )
        # An axis that still fits its widest edge keeps that edge, so that one bucket covers all before it.
        widest = tuple(max(edges) for edges in zip(sizes, *self._used, strict=True))
        kept = tuple(any(bucket[axis] >= size for bucket in self._used) for axis, size in enumerate(sizes))
        roomy = _where(free, _where(kept, widest, tight), sizes)
        return roomy if math.prod(roomy) <= MOST_GROWTH * max(map(math.prod, (sizes, *self._seen))) else tight

    def _revise(self) -> None:
        compile_seconds, curve = self._costs.compile_seconds, self._costs.curve()
        self._revise_at = self._calls + (self._calls if curve else 2)
        if compile_seconds is not None and curve is not None:
            # A run of unknown length is taken to be half over, which wastes at most what it saves.
            left = self._run.calls_left(self._calls) or max(self._calls, self._forecast_calls - self._calls)
            mix = self._forecast + self._seen
            if not self._forecast:
                left = min(left, 8 * self._calls)  # A few batches say little about thousands.
            self._planned = self._run.agree(
                cheapest(
                    mix,
                    left,
                    self._used,
                    _CAUTION * max(compile_seconds, self._run.least_compile_seconds),
                    curve,
                )
            )
        self.publish()

    def publish(self) -> None:
        if not self._calls or len(next(iter(self._seen))) < 2:
            return
        lengths: Counter[int] = Counter()
        for sizes, count in self._seen.items():
            lengths[sizes[1]] += count
        real, padded = (
            sum(math.prod(s) * n for s, n in counts.items()) for counts in (self._seen, self._used)
        )
        saved = None
        if (compile_seconds := self._costs.compile_seconds) and (curve := self._costs.curve()):
            work, padded_work = (
                sum(curve(s) * n for s, n in counts.items()) for counts in (self._seen, self._used)
            )
            saved = round((len(self._seen) - len(self._used)) * compile_seconds - (padded_work - work), 2)
        self._run.publish(
            Plan(sorted(lengths.items()), sorted(self._used), len(self._seen), 1 - real / padded, saved)
        )


def _where(chosen: tuple[bool, ...], then: Sizes, otherwise: Sizes) -> Sizes:
    return tuple(a if take else b for take, a, b in zip(chosen, then, otherwise, strict=True))
