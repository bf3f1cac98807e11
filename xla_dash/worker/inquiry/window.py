"""A few traced steps in a row, and what they prove."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from xla_dash.places import Places
from xla_dash.record.schema import Clue
from xla_dash.worker.batches import Batch
from xla_dash.worker.inquiry import differences
from xla_dash.worker.inquiry.differences import Difference
from xla_dash.worker.inquiry.tracing import Shape, Trace

SHORTEST = 3
# Recompiles that come only now and then are waited for this long.
_LONGEST = 16


class _Step(NamedTuple):
    number: int
    batch: Batch
    trace: Trace


class Window:
    def __init__(self, places: Places, awaits_compiles: bool) -> None:
        self._places = places
        self._awaits_compiles = awaits_compiles
        self._steps: list[_Step] = []
        self._causes: list[tuple[int, Difference]] = []
        self._unexplained = 0

    def add(self, number: int, batch: Batch, compiled: bool, trace: Trace) -> None:
        alike = next((step for step in reversed(self._steps) if step.batch.shapes == batch.shapes), None)
        found = None
        if alike and compiled:
            found = differences.first_difference(alike.trace, trace)
            self._unexplained += found is None
        elif self._steps and not alike:
            earlier = self._steps[-1]
            changed: set[Shape] = {tuple(shape) for _, shape in set(batch.shapes) - set(earlier.batch.shapes)}
            found = differences.source_of_batch(earlier.trace, trace, changed)
        self._causes += [(number, found)] if found else []
        self._steps.append(_Step(number, batch, trace))

    @property
    def is_complete(self) -> bool:
        settled = not self._awaits_compiles or any(self.recompiles())
        return len(self._steps) >= (SHORTEST if settled else _LONGEST)

    def recompiles(self) -> Iterator[Clue]:
        """A cause counts once it has struck twice. Logging changes the graph too, but only once."""
        strikes = Counter(cause[:3] for _, cause in self._causes)
        for number, cause in self._causes:
            if strikes.pop(cause[:3], 0) >= (1 if cause.kind == "batch-shape" else 2):
                yield Clue(cause.kind, number, self._places.of(cause.site), *cause[2:])
        if self._unexplained >= SHORTEST:
            yield Clue("live-tensors", self._steps[1].number)

    def trips(self) -> Iterator[Clue]:
        """Reads that every step made, and fallbacks that two did. `seconds` is for one step."""
        counts = Counter(trip for step in self._steps for trip in step.trace.trips)
        for trip, count in counts.items():
            kind, site, subject = trip
            if count >= (2 if kind == "fallback" else max(2, len(self._steps))):
                timed = [seconds for step in self._steps if (seconds := step.trace.trips.get(trip))]
                yield Clue(
                    kind,
                    self._steps[0].number,
                    self._places.of(site),
                    subject,
                    seconds=min(timed, default=None),
                )
