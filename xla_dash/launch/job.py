"""Everything that a worker needs. It holds the real arguments, so it never touches the run folder."""

from __future__ import annotations

import contextlib
import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from xla_dash.devices.base import Device
from xla_dash.launch.outside import Membership
from xla_dash.places import Places, Sources, notebook_cells
from xla_dash.record.schema import Process
from xla_dash.record.writer import HostWriter
from xla_dash.redaction import Redactor
from xla_dash.settings import Settings
from xla_dash.targets import Program

# The worker's exit code after a Stop.
STOPPED = 75


@dataclass(frozen=True)
class Shipped:
    """A function or cell on its way to a worker. Its pickle travels in a file of its own."""

    kind: Literal["function", "cell"]
    sources: Sources


@dataclass(frozen=True)
class Job:
    folder: Path
    # For files that die with the run. The supervisor creates and removes it.
    scratch: Path
    started: float
    # The kernel or command, which the run does not outlive.
    owner: Process
    settings: Settings
    device: Device
    # The replicas that this job starts. An outside launcher may start more.
    nprocs: int
    membership: Membership | None
    code: Program | Shipped | None
    launches_itself: bool
    # A trial or a rerun, whose framework must not write over the checkpoints of the real run.
    own_checkpoints: bool
    cwd: str
    sys_path: list[str]
    environment: dict[str, str]

    @property
    def exit_marker(self) -> Path:
        """Made by a worker that is done. The RAM that Python's teardown then takes is not the run's."""
        return self.scratch / "exiting"

    @property
    def is_replicated(self) -> bool:
        return self.nprocs > 1 or (self.membership is not None and self.membership.parts > 1)

    @property
    def part(self) -> str:
        return self.membership.part if self.membership else ""

    def host_writer(self) -> HostWriter:
        return HostWriter(self.folder, self.part, self.started)

    def announce(self, rank: int) -> None:
        """Tell the supervisor and the leader which replica this process is."""
        with contextlib.suppress(OSError):
            (self.scratch / f"replica-{os.getpid()}-{rank}").touch()

    def ranks_by_pid(self) -> dict[int, int]:
        names = sorted((file.name.split("-") for file in self.scratch.glob("replica-*")), reverse=True)
        return {int(pid): int(rank) for _, pid, rank in names}

    def places(self) -> Places:
        sources = (
            self.code.sources
            if isinstance(self.code, Shipped)
            else notebook_cells()
            if self.settings.here
            else {}
        )
        return Places(sources, self.redactor())

    def redactor(self) -> Redactor:
        return Redactor(self.code.args if isinstance(self.code, Program) else (), self.environment)


def read_job(descriptor: int) -> Job:
    # pread, since the supervisor and the worker share the file's offset.
    job: Job = pickle.loads(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
    return job
