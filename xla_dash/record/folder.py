"""Creating, finding and opening run folders."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
import socket
from pathlib import Path

import msgspec
import psutil

from xla_dash.errors import XlaDashError
from xla_dash.record.schema import (
    CHECKPOINTS,
    FORMAT_VERSION,
    HOST_EVENTS,
    LABEL,
    LONGEST_LINE,
    MANIFEST,
    MOST_RANKS,
    OUTPUT,
    RANK_EVENTS,
    RESULT,
    SPARE_END,
    STOP_REQUESTS,
    WEIGHTS,
    Label,
    Manifest,
    Process,
)

DEFAULT_ROOT = "xla_dash_runs"


def create(name: str, out: str | None) -> tuple[Path, str]:
    """A new, empty folder, and the run's name, which gains a number if it was taken."""
    if out is None:
        return _create_numbered(name)
    path = Path(out).expanduser().absolute()
    path.mkdir(parents=True, exist_ok=True)
    if any(path.iterdir()) or not claim(path):
        raise taken(path)
    return path, name


def claim(path: Path) -> bool:
    """Of several commands that find a folder empty at once, one gets True."""
    try:
        (path / STOP_REQUESTS).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def taken(path: Path) -> XlaDashError:
    holds = "an earlier run" if is_run(path) or (path / STOP_REQUESTS).exists() else "other files"
    return XlaDashError(f"{path} already holds {holds}. Give --out a new or empty folder.")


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
        claim(path)
        return path, name if number == 1 else f"{name} #{number}"


def is_run(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def _publish(file: Path, content: msgspec.Struct) -> None:
    # Renamed into place, so that another dashboard never reads half of it.
    draft = file.with_name(f"{file.name}.new")
    draft.write_bytes(msgspec.json.format(msgspec.json.encode(content)))
    draft.rename(file)


def write_manifest(path: Path, manifest: Manifest) -> None:
    _publish(path / MANIFEST, manifest)


def write_label(path: Path, label: Label) -> None:
    try:
        _publish(path / LABEL, label)
    except OSError as error:
        raise XlaDashError(f"Cannot change {path}: {error}. Copy the run to a folder of your own.") from error


def read_label(path: Path) -> Label:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((path / LABEL).read_bytes(), type=Label)
    return Label()


class _Versioned(msgspec.Struct):
    format: int


def read_manifest(path: Path) -> Manifest:
    if not is_run(path):
        raise XlaDashError(
            f"{path} is not a run folder: it has no {MANIFEST}. `xla_dash.runs()` lists the runs here."
        )
    with (path / MANIFEST).open("rb") as file:
        data = file.read(LONGEST_LINE)
    try:
        if msgspec.json.decode(data, type=_Versioned).format > FORMAT_VERSION:
            raise XlaDashError(f"{path} was recorded by a newer xla-dash. Upgrade xla-dash to open it.")
        manifest = msgspec.json.decode(data, type=Manifest)
        nprocs = manifest.settings.nprocs
        if manifest.host_limit_bytes < 1 or (isinstance(nprocs, int) and not 0 < nprocs <= MOST_RANKS):
            raise msgspec.ValidationError("its nprocs or its host's RAM is impossible")
        return manifest
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise XlaDashError(f"{path / MANIFEST} is damaged ({error}). Restore it from a copy.") from error


def delete(path: Path) -> None:
    """Only what a run writes: a target may have saved its own files into the folder that --out named."""
    ours = (HOST_EVENTS, SPARE_END, OUTPUT, RANK_EVENTS, LABEL, RESULT, WEIGHTS, STOP_REQUESTS, MANIFEST)
    try:
        if read_manifest(path).own_checkpoints and (path / CHECKPOINTS).is_dir():
            shutil.rmtree(path / CHECKPOINTS)
        for name in ours:
            pattern = re.escape(name).replace(r"\{\}", r"-?\d*")
            for file in [file for file in path.iterdir() if re.fullmatch(pattern, file.name)]:
                file.unlink()
        if not any(path.iterdir()):
            path.rmdir()
    except OSError as error:
        raise XlaDashError(f"Cannot delete {path}: {error}. Check the folder's permissions.") from error


def request_stop(path: Path) -> None:
    with (path / STOP_REQUESTS).open("a") as file:
        # Lengthening a file takes no room, so Stop works on a full disk.
        file.truncate(os.fstat(file.fileno()).st_size + 1)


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
