"""Runs that something else launched as several commands, which all record into one folder."""

from __future__ import annotations

import hashlib
import re
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from xla_dash.errors import XlaDashError
from xla_dash.record import folder
from xla_dash.record.schema import HOST_EVENTS, STOP_REQUESTS, Manifest

_MANIFEST_SECONDS = 60


@dataclass(frozen=True)
class Membership:
    # The same in every command of the launch.
    launch: str
    index: int
    parts: int
    # torchrun starts a command for each replica. A TPU pod starts one for each host.
    is_torchrun: bool

    @property
    def part(self) -> str:
        """What its files add to their names."""
        return f"-{self.index}"


def detect(environment: Mapping[str, str], on_tpu: bool, out: str | None) -> Membership | None:
    if "TORCHELASTIC_RUN_ID" in environment:
        if out is None:
            raise XlaDashError(
                "Under torchrun, give every rank the same folder with --out, on a disk that all see."
            )
        names = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "WORLD_SIZE", "MASTER_PORT")
        launch = _digest(*(environment.get(name, "") for name in names))
        return Membership(launch, int(environment["RANK"]), int(environment["WORLD_SIZE"]), True)
    if not on_tpu or out is None:
        return None
    hosts = environment.get("TPU_WORKER_HOSTNAMES", "").split(",")
    if len(hosts) > 1 and environment.get("TPU_WORKER_ID", "").isdigit():
        return Membership(_digest(*hosts), int(environment["TPU_WORKER_ID"]), len(hosts), False)
    # Elsewhere only the metadata server knows of the other hosts, but their names end in their numbers.
    named = re.fullmatch(r"(t1v-.*)-w-(\d+)", socket.gethostname())
    return Membership(_digest(named[1]), int(named[2]), 1, False) if named else None


def _digest(*words: str) -> str:
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:16]


def join(out: str, membership: Membership, proposed: Manifest) -> tuple[Path, Manifest]:
    """The first command to arrive writes the manifest, and the others take its clock."""
    path = Path(out).expanduser().absolute()
    path.mkdir(parents=True, exist_ok=True)
    if any(path.iterdir()) and not (path / STOP_REQUESTS).exists():
        raise folder.taken(path)
    if folder.claim(path):
        folder.write_manifest(path, proposed)
    deadline = time.monotonic() + _MANIFEST_SECONDS
    while not folder.is_run(path) and time.monotonic() < deadline:
        time.sleep(0.05)
    manifest = folder.read_manifest(path)
    own = path / HOST_EVENTS.format(membership.part)
    if manifest.launch != membership.launch or own.exists():
        raise folder.taken(path)
    own.touch()
    return path, manifest
