"""What a run folder holds. Times are seconds since `Manifest.started`; steps count from 1."""

from __future__ import annotations

from typing import Literal

import msgspec

from xla_dash.settings import Settings

FORMAT_VERSION = 1

MANIFEST = "run.json"
HOST_EVENTS = "host.jsonl"
RANK_EVENTS = "rank-{}.jsonl"
OUTPUT = "output.log"
STOP_REQUESTS = "stop"
RESULT = "result.pkl"
WEIGHTS = "weights.pt"
CHECKPOINTS = "checkpoints"

Ending = Literal["finished", "stopped", "failed", "killed"]
Status = Literal["running"] | Ending
Activity = Literal["importing", "loading", "training", "evaluating", "saving", "compiling"]


class Process(msgspec.Struct, frozen=True):
    host: str
    pid: int
    # Seconds after boot, to tell the process from a later one with the same id.
    born: float


class Manifest(msgspec.Struct, frozen=True):
    format: int
    name: str
    target: str
    settings: Settings
    device: str
    started: float
    host_limit_bytes: int
    versions: dict[str, str]
    owner: Process


class _Event(msgspec.Struct, tag_field="event", tag=str.lower, omit_defaults=True):
    pass


class Supervised(_Event):
    """The process whose end, without an `End`, means that the run was killed."""

    by: Process


class HostMemory(_Event):
    time: float
    bytes: int


class End(_Event):
    time: float
    status: Ending
    reason: str | None = None
    over_memory_limit: bool = False


class Steps(_Event):
    """Consecutive optimizer updates, a column a figure. `executions` is the total so far."""

    time: list[float]
    samples: list[int | None]
    tokens: list[int | None]
    device_bytes: list[int | None]
    executions: int


class Values(_Event):
    """Points of the loss or another metric. JSON has no NaN or infinity, so those are strings."""

    name: str
    steps: list[int]
    values: list[float | Literal["nan", "inf", "-inf"]]


class Compile(_Event):
    time: float
    step: int
    seconds: float
    during: Activity
    shapes: dict[str, list[int]] = {}


class Doing(_Event):
    time: float
    activity: Activity


class Facts(_Event):
    """Things learnt along the way. A later value replaces an earlier one."""

    total_steps: int | None = None
    device_limit_bytes: int | None = None
    device_memory_source: str | None = None
    executions: int | None = None


class Patched(_Event):
    name: str
    reason: str


class Plan(_Event):
    """Bucketing so far. A later one replaces an earlier one."""

    # (length, number of batches), before padding.
    lengths: list[tuple[int, int]]
    # (rows, length, ...) of each bucket used.
    buckets: list[tuple[int, ...]]
    shapes: int
    padding_share: float
    seconds_saved: float | None


class Note(_Event):
    text: str


class Failure(_Event):
    time: float
    text: str
    file: str | None = None
    line: int | None = None


Event = (
    Supervised | HostMemory | End | Steps | Values | Compile | Doing | Facts | Patched | Plan | Note | Failure
)
