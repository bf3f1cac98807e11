"""Checks a request, makes its run folder and hands it to a supervisor."""

from __future__ import annotations

import ast
import importlib.metadata
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path

import msgspec

from xla_dash import devices
from xla_dash.errors import XlaDashError
from xla_dash.launch import memory, warm
from xla_dash.launch.job import Job, Shipped
from xla_dash.launch.shipping import names_used, ship
from xla_dash.launch.supervisor import record_own_death
from xla_dash.record import folder
from xla_dash.record.schema import FORMAT_VERSION, Manifest
from xla_dash.redaction import Redactor
from xla_dash.settings import Settings
from xla_dash.targets import Program, Target

_RECORDED_PACKAGES = ("xla-dash", "torch", "torch-xla", "transformers", "accelerate", "fairseq", "numpy")


def start(target: Target, settings: Settings, *, rerun: bool = False) -> Path:
    """Start training in a fresh process, and return the run's folder at once."""
    names = _names_in_program(target) if isinstance(target, Program) else names_used(target)
    with tempfile.TemporaryFile() as job_file, tempfile.TemporaryFile() as code_file:
        code = target if isinstance(target, Program) else ship(target, code_file)
        job = create_job(target.name, target.label, settings, code, _launches_itself(names), rerun)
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
    launches_itself: bool = False,
    rerun: bool = False,
) -> Job:
    """Refuse what cannot run; otherwise make the run's folder and manifest."""
    program = code if isinstance(code, Program) else None
    environment = {**os.environ, **(program.environment if program else {})}
    versions = _installed_versions()
    _check_torch_xla(versions)
    device = devices.detect(environment)
    nprocs = devices.resolve_nprocs(device, settings.nprocs, launches_itself)
    if nprocs > 1 and program and program.where.startswith("fairseq_cli.") and "train" not in program.where:
        raise XlaDashError(f"{program.typed} runs in one process, on the CPU. Drop --nprocs.")
    settings = msgspec.structs.replace(settings, nprocs=nprocs)
    redact = Redactor(program.args if program else (), environment)
    path, name = folder.create(
        settings.name or (Path(settings.out).name if settings.out else name), settings.out
    )
    manifest = Manifest(
        format=FORMAT_VERSION,
        name=name,
        target=redact(label),
        settings=settings,
        device=device.name,
        started=time.time(),
        host_limit_bytes=settings.memory_limit or memory.host_limit(),
        versions=versions,
        owner=folder.identify(os.getpid()),
    )
    folder.write_manifest(path, manifest)
    return Job(
        folder=path,
        scratch=Path(tempfile.gettempdir(), f"xla_dash-{uuid.uuid4().hex}"),
        started=manifest.started,
        settings=settings,
        device=device.name,
        nprocs=nprocs,
        code=code,
        launches_itself=launches_itself,
        own_checkpoints=rerun or settings.steps is not None,
        cwd=str(Path.cwd()),
        sys_path=list(sys.path),
        environment={**environment, "PJRT_DEVICE": device.name},
    )


def _installed_versions() -> dict[str, str]:
    versions = {"python": sys.version.split()[0]}
    for package in _RECORDED_PACKAGES:
        for found in importlib.metadata.distributions(name=package):
            versions.setdefault(package, found.version)
    return versions


def _check_torch_xla(versions: dict[str, str]) -> None:
    torch, xla = (".".join(versions.get(package, "").split(".")[:2]) for package in ("torch", "torch-xla"))
    if not xla:
        raise XlaDashError(
            "torch-xla is not installed. On Colab or Kaggle, choose a TPU runtime. With no accelerator,"
            ' run `pip install "torch==2.9.0" "torch-xla==2.9.0"` (the `cpu` extra).'
        )
    if torch != xla:
        has = f"torch {versions['torch']}" if torch else "no torch"
        raise XlaDashError(
            f"torch-xla {versions['torch-xla']} needs torch {xla}, but this environment has {has}."
            f' Run `pip install "torch=={xla}.*"`.'
        )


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


def _launches_itself(names: set[str]) -> bool:
    """Whether the replicas start where the target calls for them, so that its prelude runs once."""
    return (
        "notebook_launcher" in names
        or {"torch_xla", "launch"} <= names
        or {"xla_multiprocessing", "spawn"} <= names
    )
