"""Samples what a run's processes hold of host RAM.

The true figure is the sum of their PSS, which costs about 10 ms a process. Between two of those, each
process's private pages and high-water mark, which cost microseconds, show growth and short spikes.
"""

from __future__ import annotations

import contextlib
import re
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from xla_dash.record.schema import KERNEL, HostMemory
from xla_dash.record.writer import EventWriter

_FASTEST_PERIOD = 0.2
# PSS is held to this share of one core.
_DUTY = 0.03
_NOTICEABLE_BYTES = 12 * 2**20
_STATUS = re.compile(rb"VmHWM:\s+(\d+).*?VmRSS:\s+(\d+)(?:.*?RssAnon:\s+(\d+))?", re.DOTALL)
_COMPILER = re.compile(r"neuronx-cc|walrus|neuron-cc")
_SHARED = "shared imports and data"


class _Pages(NamedTuple):
    high_water: int = 0
    resident: int = 0
    private: int = 0

    @property
    def files(self) -> int:
        return self.resident - self.private


def _pages(pid: int) -> _Pages:
    with contextlib.suppress(OSError):
        if found := _STATUS.search(Path(f"/proc/{pid}/status").read_bytes()):
            return _Pages(*(1024 * int(kib or found[2]) for kib in found.groups()))
    return _Pages()


class _Holder:
    """Processes change while they are measured, one after another. Whatever may have been counted twice is
    left for the next measurement, since it could end a run that is within its limit.
    """

    def __init__(self, process: psutil.Process, name: str, before_any_was_measured: _Pages) -> None:
        self.process, self.name = process, name
        before, pss, self.pages = _pages(process.pid), process.memory_full_info().pss, _pages(process.pid)
        self._private = max(before.private, self.pages.private)
        self._files = max(before.files, self.pages.files)
        # A process measured earlier may have been given the whole of the pages that this one now shares.
        self._counted_files = min(before_any_was_measured.files, self._files)
        self._pss = pss - (self._files - self._counted_files)

    @property
    def uncounted(self) -> int:
        """Newly mapped pages. Only PSS can tell whether another process holds them already."""
        return max(0, self.pages.files - self._counted_files)

    def poll(self) -> tuple[int, int]:
        """What it holds now, and the most that it has held since the last poll."""
        before, now = self.pages, _pages(self.process.pid)
        self.pages = now
        change = now.private - self._private + min(0, now.files - self._files)
        held = max(0, self._pss + change) if now.resident else 0
        return held, held + (now.high_water - now.resident if now.high_water > before.high_water else 0)


class Sampler:
    def __init__(
        self,
        writer: EventWriter,
        worker: int | None,
        ranks_by_pid: Callable[[], dict[int, int]],
        warm_parent: int | None = None,
        kernel: int | None = None,
    ) -> None:
        self.worker = worker
        self._writer, self._ranks_by_pid = writer, ranks_by_pid
        self._others = {pid: name for pid, name in ((warm_parent, _SHARED), (kernel, KERNEL)) if pid}
        self._holders: list[_Holder] = []
        self._due = self._written_at = 0.0
        self._written = self._measured = 0
        self.peak = 0

    @property
    def descendants(self) -> list[psutil.Process]:
        return [holder.process for holder in self._holders if holder.process.pid not in self._others]

    def poll(self) -> None:
        polled = [(holder, *holder.poll()) for holder in self._holders]
        held = sum(size for holder, size, _ in polled if holder.name != KERNEL)
        most = sum(spike for holder, _, spike in polled if holder.name != KERNEL)
        if most > max(held, self.peak) + _NOTICEABLE_BYTES:
            self._record([(holder, spike) for holder, _, spike in polled])
            self._record([(holder, size) for holder, size, _ in polled])
        elif held > min(self.peak + _NOTICEABLE_BYTES, 1.25 * self._written) or self._is_silent():
            self._record([(holder, size) for holder, size, _ in polled])
        # New replicas and data loaders are found only by measuring.
        uncounted = sum(holder.uncounted for holder in self._holders if holder.name != KERNEL)
        if time.monotonic() >= self._due or held + uncounted > 1.25 * self._measured:
            self._measure()

    def _is_silent(self) -> bool:
        """PSS may be seconds away, and the curve would stop short of a run that ends before then."""
        return time.monotonic() - self._written_at > _FASTEST_PERIOD

    def _measure(self) -> None:
        began, cpu_before = time.monotonic(), time.thread_time()
        names, self._holders = self._names(), []
        before = {pid: _pages(pid) for pid in names}
        for pid, name in names.items():
            with contextlib.suppress(psutil.Error):
                self._holders.append(_Holder(psutil.Process(pid), name, before[pid]))
        self._record([(holder, holder.poll()[0]) for holder in self._holders])
        self._measured = self._written
        self._due = began + max(_FASTEST_PERIOD, (time.thread_time() - cpu_before) / _DUTY)

    def _names(self) -> dict[int, str]:
        names = dict(self._others)
        if self.worker is None:
            return names
        ranks = self._ranks_by_pid()
        with contextlib.suppress(psutil.Error):
            worker = psutil.Process(self.worker)
            for process in (worker, *worker.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    names[process.pid] = self._name(process, ranks, names.get(process.ppid(), ""))
        return names

    def _name(self, process: psutil.Process, ranks: dict[int, int], parent: str) -> str:
        if process.pid in ranks:
            return f"rank {ranks[process.pid]}"
        command = " ".join(process.cmdline())
        if parent == "compilers" or _COMPILER.search(command):
            return "compilers"
        if process.pid == self.worker or parent == _SHARED:
            return _SHARED
        # A fork keeps its parent's command line.
        is_loader = (
            "multiprocessing" in command or process.cmdline() == psutil.Process(process.ppid()).cmdline()
        )
        return "data loaders" if is_loader else "other programs"

    def _record(self, sizes: list[tuple[_Holder, int]]) -> None:
        holders: Counter[str] = Counter()
        ranks = self._ranks_by_pid()  # A replica may have given its rank since it was measured.
        for holder, size in sizes:
            pid = holder.process.pid
            holders[f"rank {ranks[pid]}" if pid in ranks else holder.name] += size
        self._written, self._written_at = holders.total() - holders[KERNEL], time.monotonic()
        if not self._written:
            return
        files = max(holder.pages.files for holder, _ in sizes if holder.name != KERNEL)
        # Only the fullest moment's split is shown.
        split = dict(+holders) if self._written > self.peak else {}
        self.peak = max(self.peak, self._written)
        self._writer.write(HostMemory(self._writer.now(), self._written, split, files))
