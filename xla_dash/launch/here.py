"""Watches training in this very process, for a kernel that already holds the device."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from xla_dash import metrics
from xla_dash.errors import XlaDashError
from xla_dash.launch.job import Job
from xla_dash.launch.provenance import installed_versions
from xla_dash.launch.sampler import Sampler
from xla_dash.launch.start import create_job
from xla_dash.record.schema import End, Ending
from xla_dash.settings import Settings
from xla_dash.targets import Cell, Function, Program, Target

_NEEDS_OWN_PROCESS = {
    "--nprocs": lambda settings: settings.nprocs not in (None, 1),
    "--background": lambda settings: settings.background,
    "--memory-limit": lambda settings: settings.memory_limit,
    "--precompile": lambda settings: settings.precompile,
    "--neuron-o1": lambda settings: settings.neuron_o1,
    "--neuron-transformer": lambda settings: settings.neuron_transformer,
    "--bf16-weights": lambda settings: settings.bf16_weights,
}


def prepare(name: str, label: str, settings: Settings, program: Program | None = None) -> Job:
    for option, is_given in _NEEDS_OWN_PROCESS.items():
        if is_given(settings):
            raise XlaDashError(
                f"{option} needs a process of its own, but this run is in the kernel (--here, watch() or a"
                f" Trainer). Drop {option}, or build the model in a function and run that function."
            )
    if metrics.sinks:
        raise XlaDashError("This process is already being watched. Remove the inner watch() or --here.")
    return create_job(name, label, settings, program)


@contextlib.contextmanager
def watching(job: Job, between_steps: Callable[[], None]) -> Iterator[None]:
    """Record the body into the job's folder. Stop and the end of a trial leave the body quietly."""
    writer = job.host_writer()
    done = threading.Event()
    thread = threading.Thread(
        target=_sample,
        args=(Sampler(writer, os.getpid(), lambda: {os.getpid(): 0}), done),
        name="xla_dash memory",
        daemon=True,
    )
    thread.start()
    end = End(0.0, "failed", "torch-xla could not be imported.")
    try:
        with _session(job, between_steps, end):
            yield
    finally:
        done.set()
        thread.join()
        end.time = writer.now()
        writer.end(end)


def _sample(sampler: Sampler, done: threading.Event) -> None:
    while not done.is_set():
        sampler.poll()
        done.wait(0.1)


@contextlib.contextmanager
def _session(job: Job, between_steps: Callable[[], None], end: End) -> Iterator[None]:
    from xla_dash.worker.execute import describe_failure
    from xla_dash.worker.session import Session
    from xla_dash.worker.stopping import Stopped, TrialOver

    session = Session(job)
    session.stopper.between_steps = between_steps
    if too_late := job.device.prepare_this_process(installed_versions()):
        session.note(too_late)
    status: Ending = "finished"
    try:
        session.install()
        yield
    except TrialOver:
        pass
    except Stopped:
        status = "stopped"
    except KeyboardInterrupt:
        status = "stopped"
        raise
    except BaseException as error:
        if not (isinstance(error, SystemExit) and not error.code):
            status = "failed"
            session.recorder.write(describe_failure(error, job, session.recorder.now()))
        raise
    finally:
        session.uninstall()
        session.close()
        end.status, end.reason = status, None


def call(target: Target, job: Job) -> Any:
    from xla_dash.worker import execute

    if isinstance(target, Function):
        return target.function(*target.args)
    if isinstance(target, Cell):
        return execute.run_cell(target.code, target.namespace, target.file)
    with _borrowed_interpreter(target):
        try:
            execute.load_program(target, job)()
        except SystemExit as exit_:
            if exit_.code:
                raise XlaDashError(
                    f"{target.typed} exited with {exit_.code}. See its output above."
                ) from None
    return None


@contextlib.contextmanager
def _borrowed_interpreter(program: Program) -> Iterator[None]:
    argv, path = sys.argv, list(sys.path)
    variables = {name: os.environ.get(name) for name in program.environment}
    os.environ.update(program.environment)
    try:
        yield
    finally:
        sys.argv, sys.path[:] = argv, path
        for name, value in variables.items():
            del os.environ[name]
            os.environ.update({} if value is None else {name: value})
