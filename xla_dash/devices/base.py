"""What xla_dash needs from a kind of device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar


class MemoryGauge:
    """Device memory as the runtime reports it. Lives in a worker."""

    source = "in use, as the runtime reports it"
    limit: int | None = None

    def prepare(self, scratch: Path) -> None:
        """Called in a fresh worker before its first graph."""

    def read(self, batch: object, compiled: bool, resident: Callable[[], int]) -> int:
        """Bytes at the end of a step. `batch` stands for its shapes; `resident` sizes the live weights."""
        import torch_xla.core.xla_model as xm

        info = xm.get_memory_info()
        self.limit = int(info["bytes_limit"])
        return int(info["bytes_used"])


class Device(ABC):
    name: ClassVar[str]

    def __init__(self, root: Path = Path("/")) -> None:
        self.root = root

    @abstractmethod
    def count(self) -> int:
        """How many devices of this kind the host has."""

    @abstractmethod
    def replica_counts(self) -> list[int]:
        """The values of nprocs that work, in rising order."""

    @abstractmethod
    def explain_counts(self) -> str:
        """Why those, as a clause."""

    @abstractmethod
    def launch(self, replica: Callable[[int], None], nprocs: int, scratch: Path) -> None:
        """In a worker: call `replica(rank)` in each of `nprocs` forked, connected processes."""

    def memory_gauge(self) -> MemoryGauge:
        return MemoryGauge()
