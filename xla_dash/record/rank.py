"""What one replica recorded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sized
from pathlib import Path

import msgspec

from xla_dash.record import schema
from xla_dash.record.columns import Column, Series
from xla_dash.record.tail import Tail


class Rank:
    def __init__(self, path: Path) -> None:
        self.tail = Tail(path)
        self.time = Column()
        self.samples = Column()
        self.tokens = Column()
        self.real_tokens = Series()
        self.device_bytes = Column()
        self.values: dict[str, Series] = defaultdict(Series)
        self.compiles: list[schema.Compile] = []
        self.compile_seconds = 0.0
        # Graphs that a vendor's compiler took from its cache, though the runtime counted a compile.
        self.cached: list[schema.Compile] = []
        self._runtime_cache_hits = 0
        self.executions: int | None = None
        self.doing: schema.Doing | None = None
        # Times, and indices into ACTIVITIES.
        self.phases = Series()
        self.facts = schema.Facts()
        self.patches: dict[str, str] = {}
        self.plan: schema.Plan | None = None
        self.notes: list[str] = []
        self.failure: schema.Failure | None = None
        self.clues: dict[object, schema.Clue] = {}
        self.traced_steps: list[int] = []
        self.waiting: schema.Waiting | None = None

    @property
    def steps(self) -> int:
        return len(self.time)

    @property
    def began(self) -> float:
        """When the imports were done and the target began."""
        return float(self.phases.x.array[0]) if len(self.phases) else 0.0

    @property
    def cache_hits(self) -> int:
        return self._runtime_cache_hits + len(self.cached)

    def refresh(self, was_cached: Callable[[schema.Compile], bool]) -> None:
        for event in self.tail.new_events():
            match event:
                case schema.Steps() if _even(event.time, event.samples, event.tokens, event.device_bytes):
                    self.time.extend(event.time)
                    self.samples.extend(event.samples)
                    self.tokens.extend(event.tokens)
                    self.device_bytes.extend(event.device_bytes)
                    self.executions, self._runtime_cache_hits = event.executions, event.cache_hits
                case schema.Values() if _even(event.steps, event.values):
                    series = self.real_tokens if event.name == schema.REAL_TOKENS else self.values[event.name]
                    series.extend(event.steps, event.values)
                case schema.Compile() if was_cached(event):
                    self.cached.append(event)
                case schema.Compile():
                    self.compiles.append(event)
                    self.compile_seconds += event.seconds
                case schema.Doing():
                    self.phases.extend([event.time], [schema.ACTIVITIES.index(event.activity)])
                    self.doing = event
                case schema.Facts():
                    known = {k: v for k, v in msgspec.structs.asdict(event).items() if v is not None}
                    self.facts = msgspec.structs.replace(self.facts, **known)
                    self.executions = known.get("executions", self.executions)
                case schema.Patched():
                    self.patches[event.name] = event.reason
                case schema.Plan():
                    self.plan = event
                case schema.Note():
                    self.notes.append(event.text)
                case schema.Failure():
                    self.failure = self.failure or event
                case schema.Clue():
                    self.clues[event.kind, event.place, event.subject] = event
                case schema.Traced():
                    self.traced_steps.append(event.step)
                case schema.Waiting():
                    self.waiting = event if event.place else None
                case _:
                    self.tail.damaged_lines += 1


def _even(*columns: Sized) -> bool:
    return len({len(column) for column in columns}) == 1
