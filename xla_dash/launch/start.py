"""Checks a request, makes its run folder and hands it to a supervisor."""

from __future__ import annotations

import ast
import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Set
from pathlib import Path

import msgspec

from xla_dash import devices
from xla_dash.devices.base import Device
from xla_dash.devices.tpu import Tpu
from xla_dash.errors import XlaDashError
from xla_dash.launch import exclusive, memory, outside, provenance, warm
from xla_dash.launch.job import Job, Shipped
from xla_dash.launch.outside import Membership
from xla_dash.launch.shipping import names_used, ship
from xla_dash.launch.supervisor import record_own_death
from xla_dash.record import folder
from xla_dash.record.schema import FORMAT_VERSION, Manifest
from xla_dash.redaction import Redactor
from xla_dash.settings import Settings
from xla_dash.targets import Program, Target

# Enough to meet each bucket. Its graphs are only traced, so they are quick.
_PRECOMPILE_STEPS = 60


def start(target: Target, settings: Settings, *, rerun: bool = False) -> Path:
    """Start training in a fresh process, and return the run's folder at once."""
    names = _names_in_program(target) if isinstance(target, Program) else names_used(target)
    with tempfile.TemporaryFile() as job_file, tempfile.TemporaryFile() as code_file:
        code = target if isinstance(target, Program) else ship(target, code_file)
        job = create_job(target.name, target.label, settings, code, names, rerun)
        pickle.dump(job, job_file)
        job_file.flush()
        with warm.lease(job.environment, names) as parent:
            descriptors = (job_file.fileno(), code_file.fileno(), parent.descriptor)
            arguments = [",".join(parent.preload), *map(str, descriptors), str(parent.pid)]
            supervisor = subprocess.Popen(
                warm.python_command("xla_dash.launch.supervisor", *arguments),
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                # An interrupt is for the kernel, which then stops the run in good order.
                start_new_session=True,
            )
    threading.Thread(target=_reap, args=(supervisor, job), name="xla_dash reaper", daemon=True).start()
    return job.folder


def _reap(supervisor: subprocess.Popen[bytes], job: Job) -> None:
    if code := supervisor.wait():
        record_own_death(job, code)


def create_job(
    name: str,
    label: str,
    settings: Settings,
    code: Program | Shipped | None,
    names: Set[str] = frozenset(),
    rerun: bool = False,
) -> Job:
    """Refuse what cannot run; otherwise make the run's folder. `names` are those that the target uses."""
    program = code if isinstance(code, Program) else None
    environment = {**os.environ, **(program.environment if program else {})}
    versions = provenance.installed_versions()
    provenance.require_torch_xla(versions)
    device = devices.detect(environment)
    environment = {**device.environment_for(settings, versions), "PJRT_DEVICE": device.name}
    membership = None if settings.here else outside.detect(environment, isinstance(device, Tpu), settings.out)
    nprocs, world = _count_replicas(device, settings, names, membership)
    if nprocs > 1 and program and program.where.startswith("fairseq_cli.") and "train" not in program.where:
        raise XlaDashError(f"{program.typed} runs in one process, on the CPU. Drop --nprocs.")
    if settings.precompile:
        settings = msgspec.structs.replace(settings, steps=settings.steps or _PRECOMPILE_STEPS)
    settings = msgspec.structs.replace(settings, nprocs=world)
    redact = Redactor(program.args if program else (), environment)
    manifest = Manifest(
        format=FORMAT_VERSION,
        name=settings.name or (Path(settings.out).name if settings.out else name),
        target=redact(label),
        settings=settings,
        device=device.name,
        started=time.time(),
        host_limit_bytes=settings.memory_limit or memory.host_limit(),
        versions=versions,
        owner=folder.identify(os.getpid()),
        own_checkpoints=rerun or settings.steps is not None,
        commit=provenance.git_commit(Path.cwd(), *([Path(program.where).parent] if program else [])),
        variables=provenance.xla_variables(environment, redact),
        launch=membership.launch if membership else None,
        parts=membership.parts if membership else 1,
    )
    try:
        path, manifest = _open_folder(manifest, device, membership)
        job = Job(
            folder=path,
            scratch=Path(tempfile.gettempdir(), f"xla_dash-{uuid.uuid4().hex}"),
            started=manifest.started,
            owner=folder.identify(os.getpid()),
            settings=settings,
            device=device,
            nprocs=nprocs,
            membership=membership,
            code=code,
            launches_itself=_launches_itself(names),
            own_checkpoints=manifest.own_checkpoints,
            cwd=str(Path.cwd()),
            sys_path=list(sys.path),
            environment=environment,
        )
        with contextlib.closing(job.host_writer()) as writer:
            writer.reserve()
    except OSError as error:
        raise XlaDashError(
            f"Cannot create the run's folder: {error}. Give a place that you can write to with --out."
        ) from error
    return job


def _count_replicas(
    device: Device, settings: Settings, names: Set[str], membership: Membership | None
) -> tuple[int, int]:
    """Those that this command starts, and those of the whole run as far as is known."""
    if membership and membership.is_torchrun:
        if settings.nprocs not in (None, 1):
            raise XlaDashError("torchrun starts the replicas. Drop --nprocs, and set its --nproc-per-node.")
        return 1, membership.parts
    if "use_spmd" in names or device.environment.get("XLA_USE_SPMD") == "1":
        if settings.nprocs not in (None, 1, "all"):
            raise XlaDashError(
                "The target uses SPMD, which drives every device from one process. Drop --nprocs."
            )
        return 1, 1
    on_pod = membership is not None and membership.parts > 1
    nprocs = devices.resolve_nprocs(device, settings.nprocs, on_pod or _launches_itself(names))
    return nprocs, nprocs * (membership.parts if membership else 1)


def _open_folder(manifest: Manifest, device: Device, membership: Membership | None) -> tuple[Path, Manifest]:
    settings = manifest.settings
    if membership and settings.out:
        return outside.join(settings.out, membership, manifest)
    with (
        contextlib.nullcontext(lambda path: None) if settings.here else exclusive.claiming(device) as register
    ):
        path, name = folder.create(manifest.name, settings.out)
        manifest = msgspec.structs.replace(manifest, name=name)
        folder.write_manifest(path, manifest)
        register(path)
    return path, manifest


def _names_in_program(program: Program) -> set[str]:
    try:
        tree = ast.parse(program.source())
    except (SyntaxError, ValueError):
        return set()  # The worker reports it, as Python would.
    names = set(program.where.split(".")) if program.kind != "script" else set()
    for node in ast.walk(tree):
        for field in ("id", "attr", "name", "module"):
            names.update(str(getattr(node, field, "")).split("."))
    return names


def _launches_itself(names: Set[str]) -> bool:
    """Whether the replicas start where the target calls for them, so that its prelude runs once."""
    return (
        "notebook_launcher" in names
        or {"torch_xla", "launch"} <= names
        or {"xla_multiprocessing", "spawn"} <= names
    )
