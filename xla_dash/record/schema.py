"""What a run folder holds. Times are seconds since `Manifest.started`; steps count from 1."""

from __future__ import annotations

from typing import Literal, get_args

import msgspec

from xla_dash.settings import Settings

FORMAT_VERSION = 2

MANIFEST = "run.json"
LABEL = "label.json"
# Under an outside launcher each command adds its part, such as "-3", to the names of these three.
HOST_EVENTS = "host{}.jsonl"
SPARE_END = "end{}.spare"
OUTPUT = "output{}.log"
RANK_EVENTS = "rank-{}.jsonl"
STOP_REQUESTS = "stop"
RESULT = "result.pkl"
WEIGHTS = "weights.pt"
CHECKPOINTS = "checkpoints"

Ending = Literal["finished", "stopped", "failed", "killed"]
Status = Literal["running"] | Ending
# Where ranks differ, the run's phase is the last of these that any of them is in.
Activity = Literal[
    "importing", "waiting", "training", "evaluating", "loading", "compiling", "moving", "saving"
]
ACTIVITIES: tuple[Activity, ...] = get_args(Activity)
# The name of the `Values` that count a step's tokens without their padding.
REAL_TOKENS = "real_tokens"
KERNEL = "the kernel"
MOST_RANKS = 10_000
LONGEST_LINE = 4 * 2**20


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
    # Whether `checkpoints/` is ours, as in a trial or a rerun.
    own_checkpoints: bool = False
    commit: str | None = None
    variables: dict[str, str] = {}
    # The same for all the commands of an outside launcher, which share the folder.
    launch: str | None = None
    # How many commands that is, where the launcher says.
    parts: int = 1


class Label(msgspec.Struct, frozen=True):
    """What the user has changed since."""

    name: str | None = None
    hidden: bool = False


class Place(msgspec.Struct, frozen=True, omit_defaults=True):
    """The user's innermost line or, where the stack has none, a library's."""

    file: str
    line: int
    text: str = ""
    # A library's line further in, as "package/module.py:12".
    library: str | None = None

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"


class _Event(msgspec.Struct, tag_field="event", tag=str.lower, omit_defaults=True):
    pass


class Supervised(_Event):
    """The process whose end, without an `End`, means that the run was killed."""

    by: Process


class HostMemory(_Event):
    """`bytes` is all of the run's processes. `holders` splits it, and adds the kernel."""

    time: float
    bytes: int
    holders: dict[str, int] = {}
    # The part that is mapped files, which replicas share.
    files: int = 0


class Sign(_Event):
    """A line of the output in which a vendor's compiler or runtime says what happened."""

    time: float
    kind: str
    text: str = ""


class End(_Event):
    time: float
    status: Ending
    reason: str | None = None
    over_memory_limit: bool = False
    out_of_memory: bool = False
    disk_full: bool = False
    signal: str | None = None
    # Of a crash: the Python stack, innermost call last, and the line to blame.
    stack: list[str] = []
    place: Place | None = None


class Steps(_Event):
    """Consecutive optimizer updates, a column a figure. The last two are totals so far."""

    time: list[float]
    samples: list[int | None]
    tokens: list[int | None]
    device_bytes: list[int | None]
    executions: int
    cache_hits: int = 0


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
    weight_bytes: int | None = None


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
    source: str = ""
    in_collective: bool = False


ClueKind = Literal[
    "batch-shape",
    "inner-shape",
    "argument",
    "branch",
    "live-tensors",
    "cut",
    "stall",
    "fallback",
    "unbounded-steps",
    "unbounded-micro-batches",
    "stale-optimizer",
    "untied",
    "off-device",
    "rounding",
    "loader",
    "retained",
    "loss",
]


class Clue(_Event):
    """Evidence for a finding. A later one of the same kind, place and subject replaces an earlier one."""

    kind: ClueKind
    step: int
    place: Place | None = None
    subject: str = ""
    before: str = ""
    after: str = ""
    seconds: float | None = None
    share: float | None = None


class Traced(_Event):
    """A step that gathering evidence made slower."""

    step: int


class Waiting(_Event):
    """A replica has been idle since `time`. With no `place`, it has moved on."""

    time: float
    step: int
    place: Place | None = None
    # The collective or read, if it waits for the device.
    call: str | None = None


HostEvent = Supervised | HostMemory | Sign | End
RankEvent = (
    Steps | Values | Compile | Doing | Facts | Patched | Plan | Note | Failure | Clue | Traced | Waiting
)
Event = HostEvent | RankEvent
