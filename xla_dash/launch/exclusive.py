"""One run at a time on an accelerator: a second would fail with an error that names nobody."""

from __future__ import annotations

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from xla_dash.devices.base import Device
from xla_dash.errors import XlaDashError
from xla_dash.record.reader import Record


def _running_in(path: str) -> Record | None:
    with contextlib.suppress(XlaDashError, OSError):
        record = Record(Path(path))
        record.refresh()
        return None if record.end else record
    return None


@contextlib.contextmanager
def claiming(device: Device) -> Iterator[Callable[[Path], object]]:
    """Refuses a busy device. Otherwise yields a function that is given the new run's folder."""
    if not device.is_exclusive:
        yield lambda path: None
        return
    # A run that is still importing has not opened the device yet, so runs also leave their name here.
    registry = Path(tempfile.gettempdir(), f"xla_dash-{os.getuid()}-{device.name}.latest")
    with open(os.open(registry, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+") as file:  # noqa: PTH123
        fcntl.flock(file, fcntl.LOCK_EX)
        if (latest := file.read()) and (record := _running_in(latest)):
            raise XlaDashError(
                f"The {device.title} is busy with the run {record.manifest.name!r} ({record.path})."
                " Wait for it, or stop it."
            )
        if holder := device.holder():
            pid, name = holder
            advice = (
                "That is this kernel: restart it, or use --here." if pid == os.getpid() else "End it first."
            )
            raise XlaDashError(f"The {device.title} is held by process {pid} ({name}). {advice}")
        file.seek(0)
        file.truncate()
        yield lambda path: file.write(str(path))
