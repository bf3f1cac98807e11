"""What one supervisor recorded. A run has one, or one for each command of an outside launcher."""

from __future__ import annotations

import socket
from pathlib import Path

from xla_dash.record import folder, schema
from xla_dash.record.tail import Tail


class Part:
    def __init__(self, path: Path, name: str, keeper: schema.Process | None) -> None:
        self.tail = Tail(path / schema.HOST_EVENTS.format(name))
        self._spare = path / schema.SPARE_END.format(name)
        self.output = path / schema.OUTPUT.format(name)
        self.keeper = keeper
        self.end: schema.End | None = None
        self.signs: list[schema.Sign] = []
        self.heard_at = 0.0
        self._samples: list[schema.HostMemory] = []

    def take_samples(self) -> list[schema.HostMemory]:
        samples, self._samples = self._samples, []
        return samples

    def refresh(self, now: float, silence: float) -> bool:
        """Returns whether it is over. On another host, it counts as alive for `silence` seconds."""
        if self.end is None:
            self._read()
        if self.end or self._is_kept(now, silence):
            return self.end is not None
        # Read again after seeing the keeper gone: it may have finished, or handed over, just before.
        self._read()
        spare = (event for event in Tail(self._spare).new_events() if isinstance(event, schema.End))
        self.end = self.end or next(spare, None)
        return self.end is not None or not self._is_kept(now, silence)

    def _read(self) -> None:
        for event in self.tail.new_events():
            match event:
                case schema.HostMemory():
                    self._samples.append(event)
                    self.heard_at = event.time
                case schema.Supervised():
                    self.keeper = event.by
                case schema.Sign():
                    self.signs.append(event)
                case schema.End():
                    self.end = event
                    return

    def _is_kept(self, now: float, silence: float) -> bool:
        if self.keeper and self.keeper.host == socket.gethostname():
            return folder.is_alive(self.keeper)
        return now - self.heard_at < silence
