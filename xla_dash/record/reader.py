"""Reads a run folder, and on each refresh only what has been added to it."""

from __future__ import annotations

import socket
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from xla_dash.record import folder, schema
from xla_dash.record.columns import Column, Series

_DECODER: msgspec.json.Decoder[schema.Event] = msgspec.json.Decoder(schema.Event)
# A run on another host counts as alive for this long after its last memory sample.
_SILENCE_SECONDS = 60


class _Tail:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self.damaged_lines = 0

    def new_events(self) -> Iterator[schema.Event]:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return  # Still being written, or torn by a kill.
                self._offset += len(line)
                try:
                    yield _DECODER.decode(line)
                except (msgspec.DecodeError, UnicodeDecodeError):
                    self.damaged_lines += 1


class Rank:
    """What one replica recorded."""

    def __init__(self, path: Path) -> None:
        self.tail = _Tail(path)
        self.time = Column()
        self.samples = Column()
        self.tokens = Column()
        self.device_bytes = Column()
        self.values: dict[str, Series] = defaultdict(Series)
        self.compiles: list[schema.Compile] = []
        self.compile_seconds = 0.0
        self.executions: int | None = None
        self.doing: schema.Doing | None = None
        # When the imports were done and the target began.
        self.began = 0.0
        self.facts = schema.Facts()
        self.patches: dict[str, str] = {}
        self.plan: schema.Plan | None = None
        self.notes: list[str] = []
        self.failure: schema.Failure | None = None

    @property
    def steps(self) -> int:
        return len(self.time)

    def refresh(self) -> None:
        for event in self.tail.new_events():
            match event:
                case schema.Steps():
                    self.time.extend(event.time)
                    self.samples.extend(event.samples)
                    self.tokens.extend(event.tokens)
                    self.device_bytes.extend(event.device_bytes)
                    self.executions = event.executions
                case schema.Values():
                    self.values[event.name].extend(event.steps, event.values)
                case schema.Compile():
                    self.compiles.append(event)
                    self.compile_seconds += event.seconds
                case schema.Doing():
                    self.began = self.began if self.doing else event.time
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


class Record:
    """A whole run, as far as it has been written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = folder.read_manifest(path)
        nprocs = self.manifest.settings.nprocs
        count = nprocs if isinstance(nprocs, int) else 1
        self.ranks = [Rank(path / schema.RANK_EVENTS.format(rank)) for rank in range(count)]
        self.host_bytes = Series()
        self.end: schema.End | None = None
        # The mean over ranks, which stays comparable whatever their number.
        self.loss = self.ranks[0].values["loss"] if count == 1 else Series()
        self._host = _Tail(path / schema.HOST_EVENTS)
        self._keeper = self.manifest.owner

    @property
    def status(self) -> schema.Status:
        return self.end.status if self.end else "running"

    @property
    def seconds(self) -> float:
        return self.end.time if self.end else time.time() - self.manifest.started

    @property
    def damaged_lines(self) -> int:
        return self._host.damaged_lines + sum(rank.tail.damaged_lines for rank in self.ranks)

    @property
    def failure(self) -> schema.Failure | None:
        """The first one: the other ranks usually fail only because it did."""
        return min((rank.failure for rank in self.ranks if rank.failure), key=lambda f: f.time, default=None)

    def refresh(self) -> None:
        if self.end:
            return
        end = self._read_host()
        # Read again after seeing the keeper gone: it may have finished, or handed over, just before.
        abandoned = not end and not self._is_kept() and not (end := self._read_host()) and not self._is_kept()
        for rank in self.ranks:
            rank.refresh()
        if abandoned:
            reason = "The process that was recording this run ended without a word; so did the run."
            end = schema.End(self._last_sign_of_life(), "killed", reason)
        if len(self.ranks) > 1:
            self._average_losses(complete=end is not None)
        self.end = end

    def _read_host(self) -> schema.End | None:
        for event in self._host.new_events():
            match event:
                case schema.HostMemory():
                    self.host_bytes.extend([event.time], [event.bytes])
                case schema.Supervised():
                    self._keeper = event.by
                case schema.End():
                    return event
        return None

    def _is_kept(self) -> bool:
        if self._keeper.host == socket.gethostname():
            return folder.is_alive(self._keeper)
        return self.seconds - self._last_sign_of_life() < _SILENCE_SECONDS

    def _last_sign_of_life(self) -> float:
        clocks = [self.host_bytes.x, *(rank.time for rank in self.ranks)]
        return max((float(clock.array[-1]) for clock in clocks if len(clock)), default=0.0)

    def _average_losses(self, complete: bool) -> None:
        losses = [rank.values["loss"] for rank in self.ranks]
        reached = [loss.x.array[-1] if len(loss) else 0 for loss in losses]
        done = self.loss.x.array[-1] if len(self.loss) else 0
        ready = max(reached) if complete else min(reached)
        spans = [slice(*np.searchsorted(loss.x.array, [done, ready], side="right")) for loss in losses]
        steps = np.concatenate([loss.x.array[span] for loss, span in zip(losses, spans, strict=True)])
        values = np.concatenate([loss.y.array[span] for loss, span in zip(losses, spans, strict=True)])
        unique, index, count = np.unique(steps, return_inverse=True, return_counts=True)
        self.loss.extend(unique, np.bincount(index, values, len(unique)) / count)
