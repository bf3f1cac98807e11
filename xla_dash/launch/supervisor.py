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

import psutil

from xla_dash.devices import signs
from xla_dash.launch.job import Job, read_job
from xla_dash.launch.output import OutputLog
from xla_dash.launch.postmortem import Postmortem, describe_exit
from xla_dash.launch.sampler import Sampler
from xla_dash.record import folder
from xla_dash.record.schema import OUTPUT, End, Sign, Supervised
from xla_dash.units import format_bytes

KILL_AFTER_SECONDS = 30
_TICK_SECONDS = 0.05
_MOST_SIGNS = 10_000


def record_own_death(job: Job, code: int) -> None:
    """For the process that started a supervisor which then died."""
    shutil.rmtree(job.scratch, ignore_errors=True)
    writer = job.host_writer()
    writer.end(End(writer.now(), "killed", f"The run's supervisor {describe_exit(code)}."))


class _Supervisor:
    def __init__(self, job: Job, channel: socket.socket, output: int, warm_parent: int) -> None:
        self._job = job
        self._channel = channel
        self._output = output
        self._writer = job.host_writer()
        self._log = OutputLog(job.folder / OUTPUT.format(job.part), job.redactor())
        self._sampler = Sampler(self._writer, None, job.ranks_by_pid, warm_parent, job.owner.pid)
        self._postmortem = Postmortem(job)
        self._worker: int | None = None
        self._kill_at: float | None = None
        self._signs = 0
        self._disk_was_full = False

    def run(self) -> None:
        self._writer.write(Supervised(folder.identify(os.getpid())))
        end, due = None, 0.0
        while end is None:
            readable = select.select([self._channel.fileno(), self._output], [], [], _TICK_SECONDS)[0]
            if self._output in readable:
                self._store_output()
            if self._channel.fileno() in readable:
                end = self._hear_from_parent()
            elif time.monotonic() >= due:
                due = time.monotonic() + 0.9 * _TICK_SECONDS
                end = self._look_around()
        self._kill(strays_too=end.status != "finished")
        self._drain_output()
        self._log.close()
        shutil.rmtree(self._job.scratch, ignore_errors=True)
        end.disk_full = self._disk_was_full
        self._writer.end(end)

    def _store_output(self) -> None:
        for kind, line in signs.found_in(self._log.add(os.read(self._output, 2**16))):
            self._signs += 1
            if self._signs <= _MOST_SIGNS:
                self._writer.write(Sign(self._writer.now(), kind, line))

    def _drain_output(self) -> None:
        deadline = time.monotonic() + 2  # A program that the target left behind may never fall silent.
        while select.select([self._output], [], [], 0)[0] and time.monotonic() < deadline:
            self._store_output()

    def _hear_from_parent(self) -> End | None:
        message = self._receive()
        now = self._writer.now()
        if not message:
            return End(now, "killed", "The process that workers fork from died. Run again.")
        if self._worker is None:
            self._worker = self._sampler.worker = int(message)
            return None
        self._worker = None
        self._drain_output()
        return self._postmortem.examine(int(message), now, self._log.recent, self._sampler.peak)

    def _look_around(self) -> End | None:
        if not self._job.exit_marker.exists():
            self._sampler.poll()
        with contextlib.suppress(OSError):
            disk = os.statvfs(self._job.folder)
            self._disk_was_full |= disk.f_blocks > 0 and disk.f_bfree == 0
        return self._reason_to_kill()

    def _receive(self) -> bytes:
        try:
            return self._channel.recv(64)
        except OSError:
            return b""

    def _reason_to_kill(self) -> End | None:
        now = self._writer.now()
        limit = self._job.settings.memory_limit
        if limit and self._sampler.peak > limit:
            held = format_bytes(self._sampler.peak)
            reason = f"The run held {held} of host RAM, over its limit of {format_bytes(limit)}."
            return End(now, "killed", reason, over_memory_limit=True)
        if not folder.is_alive(self._job.owner):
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

    def _kill(self, strays_too: bool) -> None:
        """Returns once the worker is gone, so that the next run finds the device free."""
        if self._worker is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._worker, signal.SIGKILL)
            self._receive()
        self._channel.close()
        # torchrun's workers and their compilers leave the worker's process group.
        strays = self._sampler.descendants if strays_too else []
        for process in strays:
            with contextlib.suppress(psutil.Error):
                process.kill()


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
