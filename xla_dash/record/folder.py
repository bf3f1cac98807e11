"""Creating, finding and opening run folders."""

from __future__ import annotations

import itertools
import re
import socket
from pathlib import Path

import msgspec
import psutil

from xla_dash.errors import XlaDashError
from xla_dash.record.schema import FORMAT_VERSION, MANIFEST, STOP_REQUESTS, Manifest, Process

DEFAULT_ROOT = "xla_dash_runs"


def create(name: str, out: str | None) -> tuple[Path, str]:
    """A new, empty folder, and the run's name, which gains a number if it was taken."""
    try:
        return _create_numbered(name) if out is None else (_claim(Path(out).expanduser().absolute()), name)
    except OSError as error:
        raise XlaDashError(
            f"Cannot create the run's folder: {error}. Give a place that you can write to with --out."
        ) from error


def _claim(path: Path) -> Path:
    path.mkdir(parents=True, exist_ok=True)
    if any(path.iterdir()):
        holds = "an earlier run" if is_run(path) else "other files"
        raise XlaDashError(f"{path} already holds {holds}. Give --out a new or empty folder.")
    return path


def _create_numbered(name: str) -> tuple[Path, str]:
    root = Path(DEFAULT_ROOT).absolute()
    root.mkdir(exist_ok=True)
    stem = re.sub(r"[^\w.+]+", "-", name).strip("-.")[:60] or "run"
    numbers = itertools.count(1)
    while True:
        number = next(numbers)
        path = root / (stem if number == 1 else f"{stem}-{number}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        return path, name if number == 1 else f"{name} #{number}"


def is_run(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def write_manifest(path: Path, manifest: Manifest) -> None:
    # Renamed into place, so that another dashboard never reads half of it.
    draft = path / f"{MANIFEST}.new"
    draft.write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
    draft.rename(path / MANIFEST)


class _Versioned(msgspec.Struct):
    format: int


def read_manifest(path: Path) -> Manifest:
    if not is_run(path):
        raise XlaDashError(
            f"{path} is not a run folder: it has no {MANIFEST}. `xla_dash.runs()` lists the runs here."
        )
    data = (path / MANIFEST).read_bytes()
    try:
        if msgspec.json.decode(data, type=_Versioned).format > FORMAT_VERSION:
            raise XlaDashError(f"{path} was recorded by a newer xla-dash. Upgrade xla-dash to open it.")
        return msgspec.json.decode(data, type=Manifest)
    except msgspec.DecodeError as error:
        raise XlaDashError(f"{path / MANIFEST} is damaged ({error}). Restore it from a copy.") from error


def request_stop(path: Path) -> None:
    with (path / STOP_REQUESTS).open("a") as file:
        file.write("\n")


def stop_requests(path: Path) -> int:
    try:
        return (path / STOP_REQUESTS).stat().st_size
    except FileNotFoundError:
        return 0


def identify(pid: int) -> Process:
    born = psutil.Process(pid).create_time() - psutil.boot_time()
    return Process(socket.gethostname(), pid, round(born, 2))


def is_alive(process: Process) -> bool:
    try:
        same = abs(identify(process.pid).born - process.born) < 2
        return same and psutil.Process(process.pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
