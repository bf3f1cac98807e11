"""XLA's CPU device: the real tracer and compiler, with replicas as processes joined by gloo."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from xla_dash.devices.base import Device, MemoryGauge
from xla_dash.settings import Settings

# With XNNPACK, a large matrix product in a graph that runs again misses in-place updates of its weights.
# It seems to pack them once for each address.
_XNNPACK = "--xla_cpu_use_xnnpack"
_GRAPH_SIZES = re.compile(
    r"Graph input size: ([\d.]+) GB\n.*output size: ([\d.]+) GB\n.*Aliased Input size: ([\d.]+) GB\n"
    r".*Intermediate tensor size: ([\d.]+) GB"
)


class CpuGauge(MemoryGauge):
    """The CPU runtime reports no memory, but its compiler states each graph's buffers."""

    source = "weights and optimizer state (the CPU device reports none)"

    def __init__(self) -> None:
        self._report: Path | None = None
        self._offset = 0
        self._by_batch: dict[object, int] = {}
        self._latest = 0

    def prepare(self, scratch: Path) -> None:
        if not any(name.startswith("PT_XLA_DEBUG") for name in os.environ):
            self._report = scratch / f"graphs-{os.getpid()}.txt"
            os.environ.update(PT_XLA_DEBUG_LEVEL="1", PT_XLA_DEBUG_FILE=str(self._report))
            self.source = "buffers of the step's graph, from the CPU compiler"

    def read(self, batch: object, compiled: bool, resident: Callable[[], int]) -> int:
        if compiled or not self._latest:
            self._by_batch[batch] = max(self._by_batch.get(batch, 0), resident(), *self._new_graphs())
        self._latest = self._by_batch.get(batch, self._latest)
        return self._latest

    def _new_graphs(self) -> list[int]:
        if self._report is None or not self._report.exists():
            return []
        with self._report.open(errors="replace") as file:
            file.seek(self._offset)
            sizes = [map(float, found) for found in _GRAPH_SIZES.findall(file.read())]
            self._offset = file.tell()
        return [
            int((inputs + outputs - shared + scratch) * 2**30) for inputs, outputs, shared, scratch in sizes
        ]


class Cpu(Device):
    name = "CPU"
    title = "CPU device"

    def count(self) -> int:
        return len(os.sched_getaffinity(0))

    def replica_counts(self) -> list[int]:
        # More replicas than cores is slow but useful: it shows what eight TPU workers do to host RAM.
        return list(range(1, max(8, self.count()) + 1))

    def explain_counts(self) -> str:
        return f"the CPU device runs at most {self.replica_counts()[-1]} replicas on this machine"

    def describe(self) -> str:
        return f"XLA's CPU device, {self.count()} cores"

    def environment_for(self, settings: Settings, versions: Mapping[str, str]) -> dict[str, str]:
        return super().environment_for(settings, versions) | self._repaired_flags(versions)

    def prepare_this_process(self, versions: Mapping[str, str]) -> str | None:
        flags, torch_xla = self._repaired_flags(versions), sys.modules.get("torch_xla")
        if flags and torch_xla and torch_xla._XLAC._xla_runtime_is_initialized():
            return (
                "torch-xla 2.9's CPU device can multiply by out-of-date weights, and it started too early for"
                " xla_dash to prevent that. Restart, and run `%load_ext xla_dash` before using the device, or"
                f" set XLA_FLAGS={_XNNPACK}=false."
            )
        os.environ.update(flags)
        return None

    def _repaired_flags(self, versions: Mapping[str, str]) -> dict[str, str]:
        given = self.environment.get("XLA_FLAGS", "")
        # No other release is known to have the fault, and a flag that XLA does not know ends the process.
        if _XNNPACK in given or not versions.get("torch-xla", "").startswith("2.9."):
            return {}
        return {"XLA_FLAGS": f"{given} {_XNNPACK}=false".strip()}

    def spawn(self, replica: Callable[[int], int], nprocs: int, scratch: Path) -> dict[int, int]:
        from xla_dash.devices import gloo
        from xla_dash.devices.spawners import fork_replicas

        def joined(rank: int) -> int:
            gloo.join_forks(rank, nprocs, scratch)
            return replica(rank)

        return fork_replicas(joined, nprocs)

    def join_torchrun(self) -> None:
        from xla_dash.devices import gloo

        gloo.join_torchrun()

    def await_upload(self, tensor: Any) -> None:
        import torch
        from torch_xla.utils.dlpack import to_dlpack

        with contextlib.suppress(RuntimeError):  # DLPack has no 8-bit floats.
            # The export waits for the buffer, and copies nothing. Only importing it lets go of it again.
            torch.from_dlpack(to_dlpack(tensor))

    def memory_gauge(self) -> MemoryGauge:
        return CpuGauge()
