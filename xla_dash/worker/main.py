"""A worker's life: it trains alone, or leads the replicas that it forks."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
import gc
import io
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from xla_dash import metrics
from xla_dash.errors import XlaDashError
from xla_dash.launch.job import STOPPED, Job, read_job
from xla_dash.launch.postmortem import signal_name
from xla_dash.launch.warm import VOLATILE_VARIABLES
from xla_dash.record import folder
from xla_dash.record.schema import Failure
from xla_dash.worker import execute
from xla_dash.worker.recorder import Recorder

_PR_SET_PDEATHSIG = 1


class _ReplicaEnded(BaseException):
    def __init__(self, rank: int, code: int) -> None:
        self.rank = rank
        self.code = code


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _settle_in(job: Job) -> None:
    _die_with_parent()
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        # Whole lines even under PYTHONUNBUFFERED, so that replicas do not write into each other's.
        stream.reconfigure(line_buffering=True, write_through=False)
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
    from xla_dash.worker import housemates, results, spawning
    from xla_dash.worker.session import Session
    from xla_dash.worker.stopping import Stopped, TrialOver

    job.announce(rank)
    job.device.prepare_replica(rank, job.settings)
    session = Session(job, rank)
    value, code = None, 0
    try:
        with housemates.one_at_a_time():
            session.install()
            spawning.run_inline(session.patcher, rank, job.is_replicated)
        value = target()
    except TrialOver:
        pass
    except Stopped:
        code = STOPPED
    except BaseException as error:
        code = _report(error, job, session.recorder)
    if code in (0, STOPPED):
        housemates.meet()  # Undoing our patches undoes those made on top of them.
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

    def replica(rank: int) -> int:
        _die_with_parent()
        torch.set_num_threads(1)  # As torchrun does. OpenMP's threads do not survive a fork.
        if whole_program:
            _reseed()
        code = _train(job, rank, lambda: target(rank))
        if whole_program and not metrics.sinks:  # The last replica of this process.
            # multiprocessing skips these, which close the target's logs and files.
            atexit._run_exitfuncs()
            gc.collect()
        return 0 if code == STOPPED else code

    gc.freeze()  # A replica's collections would copy every page of the notebook's data.
    if failures := job.device.spawn(replica, job.nprocs, job.scratch):
        pid = min(failures, key=failures.__getitem__)  # A signal is the cause, and an exit its echo.
        raise _ReplicaEnded(job.ranks_by_pid().get(pid, 0), failures[pid])
    if folder.stop_requests(job.folder):
        sys.exit(STOPPED)
    if job.settings.steps:
        sys.exit(0)  # What follows the launch expects a trained model and its checkpoint.


def _lead(job: Job, code_file: int) -> int:
    _import_torch_xla()
    _reseed()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        job.device.join_torchrun()
    target = execute.load(job, code_file)
    if job.nprocs == 1 or "TORCHELASTIC_RUN_ID" in os.environ:
        return _train(job, _own_rank(), target)
    if job.launches_itself:
        from xla_dash.worker import spawning

        with spawning.redirect(lambda function: _launch(job, function, whole_program=False)):
            target()
    else:
        _launch(job, lambda rank: target(), whole_program=True)
    return 0


def _own_rank() -> int:
    return int(os.environ["RANK"]) if "TORCHELASTIC_RUN_ID" in os.environ else 0


def _die_likewise(job: Job, ended: _ReplicaEnded) -> None:
    """The supervisor sees only the leader's end."""
    number = -ended.code
    Recorder(job, ended.rank).close(Failure(0.0, f"Rank {ended.rank} was killed by {signal_name(number)}."))
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


def _work(job: Job, code_file: int) -> int:
    try:
        code = _lead(job, code_file)
    except _ReplicaEnded as ended:
        code = ended.code
        if code < 0:
            _die_likewise(job, ended)
    except BaseException as error:
        code = _report(error, job, Recorder(job, _own_rank()))
    return code


def _run_launcher(job: Job, launcher: list[str], *files: int) -> int:
    """Its workers come back into this module as a program, and open our own two files."""
    paths = [f"/proc/{os.getpid()}/fd/{file}" for file in files]
    command = [*launcher, __name__, *paths]
    code = subprocess.run(command, env=job.environment, preexec_fn=_die_with_parent, check=False).returncode
    return STOPPED if folder.stop_requests(job.folder) else abs(code)


def main(output: int, job_file: int, code_file: int) -> NoReturn:
    """In a fork of the warm parent."""
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    os.close(output)
    job = read_job(job_file)
    _settle_in(job)
    if launcher := job.device.launcher(job.nprocs, job.settings.precompile):
        code = _run_launcher(job, launcher, job_file, code_file)
    else:
        os.close(job_file)
        code = _work(job, code_file)
    with contextlib.suppress(OSError):
        job.exit_marker.touch()
    sys.exit(code)


def _main_under_launcher(job_path: str, code_path: str) -> NoReturn:
    job = read_job(os.open(job_path, os.O_RDONLY))
    _settle_in(job)
    code = _work(job, os.open(code_path, os.O_RDONLY))
    sys.exit(0 if code == STOPPED else code)


if __name__ == "__main__":
    _main_under_launcher(*sys.argv[1:])
