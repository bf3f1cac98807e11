"""Everything that a worker needs. It holds the real arguments, so it never touches the run folder."""

from __future__ import annotations

import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from xla_dash.redaction import Redactor
from xla_dash.settings import Settings
from xla_dash.targets import Program

# The worker's exit code after a Stop.
STOPPED = 75


@dataclass(frozen=True)
class Shipped:
    """A function or cell on its way to a worker. Its pickle travels in a file of its own."""

    kind: Literal["function", "cell"]
    # File name to (label such as "Cell In[3]", lines), for tracebacks.
    sources: dict[str, tuple[str, list[str]]]


@dataclass(frozen=True)
class Job:
    folder: Path
    # For files that die with the run. The supervisor creates and removes it.
    scratch: Path
    started: float
    settings: Settings
    device: str
    nprocs: int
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

    def redactor(self) -> Redactor:
        return Redactor(self.code.args if isinstance(self.code, Program) else (), self.environment)


def read_job(descriptor: int) -> Job:
    # pread, since the supervisor and the worker share the file's offset.
    job: Job = pickle.loads(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
    return job
