"""Host RAM: the real limit, and what a run's processes hold."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from xla_dash.record.schema import HostMemory
from xla_dash.record.writer import EventWriter

_FASTEST_PERIOD = 0.2
# PSS takes about 10 ms a process, so sampling is held to this share of one core.
_DUTY = 0.03


def _cgroup_limits(root: Path) -> Iterator[int]:
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers == "":
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        # Any ancestor may set the limit, and a container sees its own group as the root.
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):
                yield int((mount / level / name).read_text())


def host_limit(root: Path = Path("/")) -> int:
    """The container's limit if there is one, else the machine's RAM."""
    return min([psutil.virtual_memory().total, *_cgroup_limits(root)])


def free_share() -> float:
    machine = psutil.virtual_memory()
    return machine.available / machine.total


def with_descendants(pid: int) -> set[int]:
    try:
        return {pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))}
    except psutil.Error:
        return set()


def held_by(pids: Iterable[int]) -> int:
    """Sums PSS: RSS would count the pages that forked workers share once for each of them."""
    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            total += psutil.Process(pid).memory_full_info().pss
    return total


class Sampler:
    def __init__(self, writer: EventWriter) -> None:
        self._writer = writer
        self._due = 0.0
        self.latest = 0

    def sample_if_due(self, tree: int | None, *others: int) -> None:
        """Record the process `tree` with its descendants, and `others`."""
        began = time.monotonic()
        if began < self._due:
            return
        cpu_before = time.thread_time()
        self.latest = held_by({*others, *(with_descendants(tree) if tree else ())})
        self._due = began + max(_FASTEST_PERIOD, (time.thread_time() - cpu_before) / _DUTY)
        if self.latest:
            self._writer.write(HostMemory(self._writer.now(), self.latest))
