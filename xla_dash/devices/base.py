"""What xla_dash needs from a kind of device."""

from __future__ import annotations

import contextlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from xla_dash.errors import XlaDashError
from xla_dash.settings import Settings


class MemoryGauge:
    """Device memory as the runtime reports it. Lives in a worker, and raises where it cannot tell."""

    source = "in use, as the runtime reports it"
    limit: int | None = None

    def prepare(self, scratch: Path) -> None:
        """Called in a fresh worker before its first graph."""

    def read(self, batch: object, compiled: bool, resident: Callable[[], int]) -> int:
        """Bytes at the end of a step. `batch` stands for its shapes; `resident` sizes the live weights."""
        info = self._ask_runtime()
        self.limit = int(info["bytes_limit"])
        return int(info["bytes_used"])

    def _ask_runtime(self) -> Mapping[str, int]:
        import torch_xla

        runtime = torch_xla._XLAC
        # SPMD's virtual device has no memory, so we ask the first chip behind it.
        device = (
            runtime._xla_get_runtime_devices()[0] if torch_xla.runtime.is_spmd() else str(torch_xla.device())
        )
        return dict(runtime._xla_memory_info(device))


class Device(ABC):
    # As PJRT_DEVICE spells it, and as people do.
    name: str
    title: ClassVar[str]
    # The device files that a process keeps open while it owns a chip.
    files: ClassVar[str | None] = None
    # The variables that give a run its own part of the host's chips.
    selectors: ClassVar[tuple[str, ...]] = ()
    # A cached compile is quick, but the next new graph will not be.
    least_compile_seconds: ClassVar[float] = 0.0

    def __init__(self, environment: Mapping[str, str], root: Path = Path("/")) -> None:
        self.environment = dict(environment)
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
    def describe(self) -> str:
        """The hardware, in a few words."""

    def conflicts(self, versions: Mapping[str, str]) -> list[str]:
        """What is known to break on this host, each with its fix."""
        return []

    def environment_for(self, settings: Settings, versions: Mapping[str, str]) -> dict[str, str]:
        """A worker's variables. Refuses settings that this device does not have."""
        for option in ("neuron_transformer", "neuron_o1", "precompile"):
            if getattr(settings, option):
                raise XlaDashError(
                    f"--{option.replace('_', '-')} is for Trainium, and this is the {self.title}. Drop it."
                )
        return dict(self.environment)

    def prepare_this_process(self, versions: Mapping[str, str]) -> str | None:
        """For training in the kernel: set what a worker is given. If it is too late, says what to do."""
        return None

    def launcher(self, nprocs: int, precompile: bool) -> list[str]:
        """The command that starts the workers afresh, up to a module's name. None is needed if they fork."""
        return []

    def spawn(self, replica: Callable[[int], int], nprocs: int, scratch: Path) -> dict[int, int]:
        """In a worker with no launcher: run `replica(rank)` in connected replicas. It returns an exit code.

        Returns the exit code of each process that ended badly, by its id.
        """
        raise NotImplementedError(f"The {self.title} starts its replicas through a launcher.")

    def join_torchrun(self) -> None:
        """In a process that torchrun started: connect to the other replicas."""
        from torch_xla._internal import pjrt

        if int(os.environ["WORLD_SIZE"]) > 1:
            pjrt.initialize_multiprocess(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))

    def prepare_replica(self, rank: int, settings: Settings) -> None:  # noqa: B027
        """In a replica of our own, before its first graph."""

    def await_upload(self, tensor: Any) -> None:  # noqa: B027
        """Wait, where the runtime lets us, until it has freed its host copy of a tensor just sent."""

    def memory_gauge(self) -> MemoryGauge:
        return MemoryGauge()

    @property
    def is_exclusive(self) -> bool:
        return self.files is not None and not any(self.environment.get(name) for name in self.selectors)

    def holder(self) -> tuple[int, str] | None:
        """The id and name of a process that has a chip open."""
        for link in self.root.glob("proc/[0-9]*/fd/*") if self.files else ():
            with contextlib.suppress(OSError):
                if re.fullmatch(self.files or "", str(link.readlink())):
                    return int(link.parts[-3]), (link.parents[1] / "comm").read_text().strip()
        return None
