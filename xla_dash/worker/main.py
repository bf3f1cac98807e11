"""A worker's life: it trains alone, or leads the replicas that it forks."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
import gc
import io
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from xla_dash import devices
from xla_dash.devices.forking import ReplicaEnded
from xla_dash.errors import XlaDashError
from xla_dash.launch.job import STOPPED, Job, read_job
from xla_dash.launch.warm import VOLATILE_VARIABLES
from xla_dash.record import folder
from xla_dash.record.schema import Failure
from xla_dash.worker import execute
from xla_dash.worker.recorder import Recorder

_PR_SET_PDEATHSIG = 1


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _settle_in(job: Job, output: int) -> None:
    _die_with_parent()
    for descriptor, stream in enumerate((sys.stdout, sys.stderr), start=1):
        os.dup2(output, descriptor)
        assert isinstance(stream, io.TextIOWrapper)
        # Whole lines even under PYTHONUNBUFFERED, so that replicas do not write into each other's.
        stream.reconfigure(line_buffering=True, write_through=False)
    os.close(output)
    os.chdir(job.cwd)
    for name in VOLATILE_VARIABLES:
        os.environ.pop(name, None)
        os.environ.update({name: job.environment[name]} if name in job.environment else {})
    faulthandler.enable()
    # When memory runs out, the system should take the run and leave the notebook.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:  # noqa: PTH123
        score.write("900")


def _import_torch_xla() -> None:
    try:
        import torch_xla  # noqa: F401
    except ImportError as error:
        shared = "Use a Python with a shared libpython, and add its folder to LD_LIBRARY_PATH."
        fix = shared if "libpython" in str(error) else "Reinstall matching releases of torch and torch-xla."
        raise XlaDashError(f"torch-xla is installed but cannot be imported: {error}. {fix}") from error


def _reseed() -> None:
    """A fork repeats its parent's random numbers, where a fresh Python would not."""
    import numpy as np
    import torch

    np.random.seed()
    torch.default_generator.seed()


def _report(error: BaseException, job: Job, recorder: Recorder) -> int:
    """Record how a target ended badly, and return the exit code."""
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0
    if folder.stop_requests(job.folder):
        return STOPPED  # A replica's collective fails when another has stopped first.
    failure = execute.describe_failure(error, job, recorder.now())
    print(failure.text, file=sys.stderr)
    recorder.write(failure)
    return 1


def _train(job: Job, rank: int, target: Callable[[], Any]) -> int:
    """Run `target` as one watched replica."""
    from xla_dash.worker import results, spawning
    from xla_dash.worker.session import Session
    from xla_dash.worker.stopping import Stopped, TrialOver

    session = Session(job, rank)
    value, code = None, 0
    try:
        spawning.run_inline(session.patcher, rank, job.nprocs)
        session.install()
        value = target()
    except TrialOver:
        pass
    except Stopped:
        code = STOPPED
    except BaseException as error:
        code = _report(error, job, session.recorder)
    session.uninstall()
    if session.trained:
        try:
            with session.doing("saving"):
                session.probe.publish()
                results.keep(value, session.trained, job.folder, session.note)
        except Exception as error:
            session.note(f"The trained model could not be kept: {error}")
    session.close()
    return code


def _launch(job: Job, target: Callable[[int], Any], whole_program: bool) -> None:
    """Run `target(rank)` in each replica. Returns only if all of them finished."""
    import torch

    from xla_dash.worker import xla

    if xla.is_started():
        raise XlaDashError(
            "The XLA device was used before the replicas started, so they cannot have it. Create device"
            " tensors and TrainingArguments inside the function that trains, or run with --nprocs 1."
        )

    def replica(rank: int) -> NoReturn:
        _die_with_parent()
        torch.set_num_threads(1)  # As torchrun does. OpenMP's threads do not survive a fork.
        if whole_program:
            _reseed()
        code = _train(job, rank, lambda: target(rank))
        if whole_program:
            # multiprocessing skips these, which close the target's logs and files.
            atexit._run_exitfuncs()
            gc.collect()
        sys.exit(0 if code == STOPPED else code)

    devices.named(job.device).launch(replica, job.nprocs, job.scratch)
    if folder.stop_requests(job.folder):
        sys.exit(STOPPED)
    if job.settings.steps:
        sys.exit(0)  # What follows the launch expects a trained model and its checkpoint.


def _lead(job: Job, code_file: int) -> int:
    _import_torch_xla()
    _reseed()
    target = execute.load(job, code_file)
    if job.nprocs == 1:
        return _train(job, 0, target)
    if job.launches_itself:
        from xla_dash.worker import spawning

        with spawning.redirect(lambda function: _launch(job, function, whole_program=False)):
            target()
    else:
        _launch(job, lambda rank: target(), whole_program=True)
    return 0


def main(output: int, job_file: int, code_file: int) -> NoReturn:
    job = read_job(job_file)
    os.close(job_file)
    _settle_in(job, output)
    try:
        code = _lead(job, code_file)
    except ReplicaEnded as ended:
        code = ended.code
        if code < 0:
            recorder = Recorder(job, ended.rank)
            recorder.close(Failure(0.0, f"Rank {ended.rank} was killed by {signal.Signals(-code).name}."))
            os.kill(os.getpid(), signal.SIGKILL)
    except BaseException as error:
        code = _report(error, job, Recorder(job, 0))
    with contextlib.suppress(OSError):
        job.exit_marker.touch()
    sys.exit(code)
