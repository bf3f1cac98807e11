"""Records written by hand, for tests of what is worked out from a record."""

import shutil
from pathlib import Path

import msgspec
import numpy as np

import xla_dash
from xla_dash.record import folder, schema
from xla_dash.record.writer import EventWriter
from xla_dash.settings import Settings

TEMPLATE = folder.read_manifest(Path(__file__).with_name("runs") / "format-1")
ALONE = Settings(nprocs=1)


def record_run(
    name, seconds, settings=ALONE, compiles=(), samples=8, loss=lambda rank, steps: 1.0,
    cache_hits=0, host_bytes=10, status="finished", events=(),
):  # fmt: skip
    """Steps of `seconds` each. Those in `compiles` also compile for two seconds."""
    path = Path(name)
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    folder.write_manifest(
        path, msgspec.structs.replace(TEMPLATE, name=name, settings=settings, host_limit_bytes=100)
    )
    steps = np.arange(1, len(seconds) + 1)
    ends = np.cumsum(seconds + 2 * np.isin(steps, compiles)).tolist()
    unknown = [None] * len(steps)
    for rank in range(settings.nprocs):
        writer = EventWriter(path / schema.RANK_EVENTS.format(rank), 0)
        writer.write(
            schema.Doing(0, "training"),
            schema.Facts(total_steps=5000),
            *(schema.Compile(ends[step - 1] - 1e-4, step, 2, "training") for step in compiles),
            schema.Steps(ends, [samples] * len(steps), unknown, unknown, len(steps), cache_hits),
            schema.Values("loss", steps.tolist(), (np.zeros(len(steps)) + loss(rank, steps)).tolist()),
            *events,
        )
        writer.close()
    EventWriter(path / schema.HOST_EVENTS.format(""), 0).write(
        schema.HostMemory(1, host_bytes), schema.End(ends[-1], status)
    )
    return xla_dash.load(path)
