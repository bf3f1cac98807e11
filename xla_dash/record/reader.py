"""Reads a run folder, and on each refresh only what has been added to it."""

from __future__ import annotations

import math
import re
import time
from pathlib import Path

import numpy as np

from xla_dash.record import folder, schema
from xla_dash.record.columns import Series
from xla_dash.record.part import Part
from xla_dash.record.ram import Ram
from xla_dash.record.rank import Rank

# A part on another host, or one that has yet to join, counts as alive for this long.
_SILENCE_SECONDS = 120
_FILE = re.compile(r"host(-\d{1,5})\.jsonl|rank-(\d{1,4})\.jsonl")
_ABANDONED = "The process that was recording this run ended without a word; so did the run."


class Record:
    """A whole run, as far as it has been written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = folder.read_manifest(path)
        self.ranks: list[Rank] = []
        self._add_ranks(
            self.manifest.settings.nprocs if isinstance(self.manifest.settings.nprocs, int) else 1
        )
        self.parts = {} if self.manifest.launch else {"": Part(path, "", self.manifest.owner)}
        self.ram = Ram()
        self.end: schema.End | None = None
        # The mean over ranks, which stays comparable whatever their number.
        self.loss = self.ranks[0].values["loss"] if len(self.ranks) == 1 and self.parts else Series()

    @property
    def host_bytes(self) -> Series:
        return self.ram.bytes

    @property
    def status(self) -> schema.Status:
        return self.end.status if self.end else "running"

    @property
    def seconds(self) -> float:
        return self.end.time if self.end else time.time() - self.manifest.started

    @property
    def damaged_lines(self) -> int:
        tails = [*(part.tail for part in self.parts.values()), *(rank.tail for rank in self.ranks)]
        return sum(tail.damaged_lines for tail in tails)

    @property
    def failure(self) -> schema.Failure | None:
        """The first one: the other ranks usually fail only because it did."""
        return min((rank.failure for rank in self.ranks if rank.failure), key=lambda f: f.time, default=None)

    @property
    def signs(self) -> list[schema.Sign]:
        return [sign for part in self.parts.values() for sign in part.signs]

    @property
    def outputs(self) -> list[Path]:
        return [self.parts[name].output for name in sorted(self.parts, key=lambda name: (len(name), name))]

    def refresh(self) -> None:
        if self.end:
            return
        if self.manifest.launch:
            self._discover()
        now, parts = self.seconds, list(self.parts.values())
        over = [part for part in parts if part.refresh(now, _SILENCE_SECONDS)]
        for rank in self.ranks:
            rank.refresh(self._was_cached)
        self.ram.add(parts)
        end = self._ending(over, now)
        self.ram.assign_phases(self.ranks, until=math.inf if end else now - 1)
        if self.loss is not self.ranks[0].values["loss"]:
            self._average_losses(complete=end is not None)
        self.end = end

    def _add_ranks(self, count: int) -> None:
        self.ranks += [Rank(self.path / schema.RANK_EVENTS.format(n)) for n in range(len(self.ranks), count)]

    def _discover(self) -> None:
        for match in filter(None, (_FILE.fullmatch(file.name) for file in self.path.glob("*.jsonl"))):
            if match[2]:
                self._add_ranks(int(match[2]) + 1)
            elif match[1] not in self.parts:
                self.parts[match[1]] = Part(self.path, match[1], None)
                self.parts[match[1]].heard_at = (self.path / match[0]).stat().st_mtime - self.manifest.started

    def _ending(self, over: list[Part], now: float) -> schema.End | None:
        """One part that dies ends the run, since the others cannot go on without it."""
        ends = [part.end or schema.End(self._last_sign_of_life(), "killed", _ABANDONED) for part in over]
        if bad := [end for end in ends if end.status in ("failed", "killed")]:
            return min(bad, key=lambda end: end.time)
        last = max(ends, key=lambda end: (end.status == "stopped", end.time), default=None)
        awaited = (
            len(self.parts) < self.manifest.parts and now - (last.time if last else 0) < _SILENCE_SECONDS
        )
        if len(over) < len(self.parts) or awaited:
            return None
        return last or schema.End(0.0, "killed", _ABANDONED)

    def _was_cached(self, event: schema.Compile) -> bool:
        """Neuron's own cache is invisible to the runtime, but its compiler's log tells."""
        began = event.time - event.seconds
        during = [
            sign
            for part in self.parts.values()
            for sign in part.signs
            if began <= sign.time <= event.time + 0.3
        ]
        built = any(sign.kind == "compiled" and sign.time > began + 0.1 for sign in during)
        return not built and any(sign.kind == "cache-hit" for sign in during)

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
