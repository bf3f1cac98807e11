"""Records where a replica is when it has been idle for a while, which is how a hang between ranks shows."""

from __future__ import annotations

import linecache
import re
import sys
import time
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import TYPE_CHECKING

from xla_dash import places
from xla_dash.record import folder
from xla_dash.record.schema import Waiting
from xla_dash.worker.recorder import harmless

if TYPE_CHECKING:
    from xla_dash.worker.session import Session

IDLE_SECONDS = 5
_BUSY_SHARE = 0.05
_COLLECTIVE = re.compile(r"rendezvous|barrier|all_reduce|all_gather|broadcast|reduce_scatter|mesh_reduce")
# On a TPU a collective is part of a graph, so the wait shows at the next sync or read.
_DEVICE_WAIT = re.compile(
    r"(?:_xla_|\.)(sync|step_marker|wait_device_ops|get_cpu_tensors|item|cpu|tolist)(?:_\w+)?\("
)


def collective_in(functions: Iterable[tuple[str, str]]) -> str | None:
    """The first of (file, function) that is one of torch's or torch-xla's collectives."""
    ours = (name for file, name in functions if places.owner_of(file) in ("machinery", "xla_dash"))
    return next(filter(_COLLECTIVE.search, ours), None)


class StallWatch:
    """Polled from a thread of the recorder's."""

    def __init__(self, session: Session) -> None:
        self.recorder = session.recorder
        self._session = session
        self._clock = time.pthread_getcpuclockid(self._session.thread)
        self._progress: object = None
        self._since = self._cpu = 0.0
        self._told: Waiting | None = None

    @harmless
    def poll(self) -> None:
        probe, now = self._session.probe, self.recorder.now()
        progress, cpu = (probe.updates, probe.boundaries), time.clock_gettime(self._clock)
        working = probe.counters.compile_begun() or probe.activity == "waiting"
        if progress != self._progress or working or cpu - self._cpu > _BUSY_SHARE * max(now - self._since, 1):
            self._progress, self._since, self._cpu = progress, now, cpu
            # A rank that Stop has woken has not got anywhere.
            if self._told and not folder.stop_requests(self._session.job.folder):
                self.recorder.write(Waiting(now, probe.updates))
            self._told = None
        elif now - self._since > IDLE_SECONDS and (waiting := self._look()) != self._told:
            self._told = waiting
            self.recorder.write(waiting)

    def _look(self) -> Waiting:
        # Only at an idle thread, and briefly: a frame that we hold keeps its tensors alive.
        stack = [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in self._walk()]
        reads = (_DEVICE_WAIT.search(linecache.getline(file, line)) for file, line, _ in stack[:3])
        call = collective_in((file, name) for file, _, name in reversed(stack))
        place = self._session.places.of(places.site_of((file, line) for file, line, _ in stack))
        return Waiting(
            self._since, self._session.probe.updates, place, call or next((r[1] for r in reads if r), None)
        )

    def _walk(self) -> Iterable[tuple[FrameType, int]]:
        return traceback.walk_stack(sys._current_frames()[self._session.thread])
