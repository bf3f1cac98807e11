"""One small process a run: samples memory, stores output, enforces Stop, and records how the run ended."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import socket
import sys
import time

from xla_dash.launch.job import STOPPED, Job, read_job
from xla_dash.launch.memory import Sampler
from xla_dash.launch.output import OutputLog
from xla_dash.record import folder
from xla_dash.record.schema import HOST_EVENTS, End, Supervised
from xla_dash.record.writer import EventWriter
from xla_dash.units import format_bytes

KILL_AFTER_SECONDS = 30


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    cause = " (the system does that when host RAM runs out)" if code == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{cause}"


def record_own_death(job: Job, code: int) -> None:
    """For the process that started a supervisor which then died."""
    shutil.rmtree(job.scratch, ignore_errors=True)
    with contextlib.suppress(OSError), contextlib.closing(_open_writer(job)) as writer:
        writer.write(End(writer.now(), "killed", f"The run's supervisor {describe_exit(code)}."))


def _open_writer(job: Job) -> EventWriter:
    return EventWriter(job.folder / HOST_EVENTS, job.started)


class _Supervisor:
    def __init__(self, job: Job, channel: socket.socket, output: int, warm_parent: int) -> None:
        self._job = job
        self._channel = channel
        self._output = output
        self._warm_parent = warm_parent
        self._owner = folder.read_manifest(job.folder).owner
        self._writer = _open_writer(job)
        self._log = OutputLog(job.folder, job.redactor())
        self._sampler = Sampler(self._writer)
        self._worker: int | None = None
        self._kill_at: float | None = None

    def run(self) -> None:
        self._writer.write(Supervised(folder.identify(os.getpid())))
        end = None
        while end is None:
            readable = select.select([self._channel.fileno(), self._output], [], [], 0.05)[0]
            if self._output in readable:
                self._log.add(os.read(self._output, 2**16))
            if self._channel.fileno() in readable:
                end = self._hear_from_parent()
            else:
                if not self._job.exit_marker.exists():
                    self._sampler.sample_if_due(self._worker, self._warm_parent)
                end = self._reason_to_kill()
        self._kill()
        while select.select([self._output], [], [], 0)[0]:
            self._log.add(os.read(self._output, 2**16))
        self._log.close()
        shutil.rmtree(self._job.scratch, ignore_errors=True)
        self._writer.write(end)

    def _hear_from_parent(self) -> End | None:
        message = self._receive()
        now = self._writer.now()
        if not message:
            return End(now, "killed", "The process that workers fork from died. Run again.")
        if self._worker is None:
            self._worker = int(message)
            return None
        code, self._worker = int(message), None
        if code == 0:
            return End(now, "finished")
        if code == STOPPED or folder.stop_requests(self._job.folder):
            return End(now, "stopped")
        return End(now, "failed" if code > 0 else "killed", f"The training process {describe_exit(code)}.")

    def _receive(self) -> bytes:
        try:
            return self._channel.recv(64)
        except OSError:
            return b""

    def _reason_to_kill(self) -> End | None:
        now = self._writer.now()
        limit = self._job.settings.memory_limit
        if limit and self._sampler.latest > limit:
            held = format_bytes(self._sampler.latest)
            reason = f"The run held {held} of host RAM, over its limit of {format_bytes(limit)}."
            return End(now, "killed", reason, over_memory_limit=True)
        if not folder.is_alive(self._owner):
            return End(now, "killed", "The kernel or command that started this run ended.")
        requests = folder.stop_requests(self._job.folder)
        if requests and (requests > 1 or self._worker is None or self._stop_is_ignored()):
            return End(now, "stopped")
        return None

    def _stop_is_ignored(self) -> bool:
        if self._kill_at is not None and time.monotonic() >= self._kill_at and not self._is_saving():
            return True
        if self._kill_at is None or time.monotonic() >= self._kill_at:
            self._kill_at = time.monotonic() + KILL_AFTER_SECONDS
        return False

    def _is_saving(self) -> bool:
        from xla_dash.record.reader import Record  # Brings numpy, which an ordinary run never needs here.

        record = Record(self._job.folder)
        record.refresh()
        return any(rank.doing and rank.doing.activity == "saving" for rank in record.ranks)

    def _kill(self) -> None:
        """Returns once the worker is gone, so that the next run finds the device free."""
        if self._worker is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._worker, signal.SIGKILL)
            self._receive()
        self._channel.close()


def main(preload: str, job_file: int, code_file: int, control: int, warm_parent: int) -> None:
    job = read_job(job_file)
    job.scratch.mkdir(mode=0o700)
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    # Our copy of the write end stays open, so that the pipe never reads as endlessly ready.
    output, worker_output = os.pipe()
    with socket.socket(fileno=control) as parent, theirs:
        descriptors = [theirs.fileno(), worker_output, job_file, code_file]
        socket.send_fds(parent, [f"start,{preload}".rstrip(",").encode()], descriptors)
    os.close(code_file)
    _Supervisor(job, ours, output, warm_parent).run()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
