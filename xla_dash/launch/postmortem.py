"""Works out how a worker ended from what it left: its exit code, its last output, and the system's counts."""

from __future__ import annotations

import re
import signal

from xla_dash import places
from xla_dash.launch import memory
from xla_dash.launch.job import STOPPED, Job
from xla_dash.record import folder
from xla_dash.record.schema import End

_FATAL = re.compile(r"Fatal Python error: (.*)\n((?:.*\n)*)")
_FAULTS = {"Segmentation fault": "SIGSEGV", "Aborted": "SIGABRT", "Bus error": "SIGBUS"}
_THREAD = re.compile(r"(Current t|T)hread 0x.*\n((?:  .*\n)*)")
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_DEEPEST = 15
# Where the system does not count its kills, a SIGKILL above this share of the limit is taken for one.
_NEARLY_FULL = 0.85


def describe_exit(code: int) -> str:
    return f"exited with code {code}" if code >= 0 else f"was killed by {signal_name(-code)}"


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


class Postmortem:
    """Made before the worker starts."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._kills_before = memory.oom_kills()

    def examine(self, code: int, now: float, output: str, peak_bytes: int) -> End:
        if code == 0:
            return End(now, "finished")
        if code == STOPPED or folder.stop_requests(self._job.folder):
            return End(now, "stopped")
        end = End(now, "failed" if code > 0 else "killed", f"The training process {describe_exit(code)}.")
        end.signal = signal_name(-code) if code < 0 else None
        # A data loader's or torchrun's parent outlives the victim, and names the signal.
        if code == -signal.SIGKILL or re.search(
            r"SIGKILL|signal: Killed|exited unexpectedly|\[F137\]", output
        ):
            end.out_of_memory = self._ran_out(peak_bytes)
        if fatal := _FATAL.search(output):
            end.signal = end.signal or _FAULTS.get(fatal[1])
            self._add_stack(end, fatal[2])
        return end

    def _ran_out(self, peak_bytes: int) -> bool:
        kills = memory.oom_kills()
        if kills is None or self._kills_before is None:
            return peak_bytes > _NEARLY_FULL * memory.host_limit()
        return kills > self._kills_before

    def _add_stack(self, end: End, report: str) -> None:
        """From faulthandler's report. A thread of XLA's own has no stack; the main one is listed last."""
        threads = _THREAD.findall(report.partition("Fatal Python error")[0])
        if not threads:
            return
        crashed = next((frames for which, frames in threads if which != "T"), threads[-1][1])
        # faulthandler escapes what is not ASCII.
        frames = _FRAME.findall(crashed.encode().decode("unicode_escape"))
        words = self._job.places()
        end.place = words.of(places.site_of((file, int(line)) for file, line, _ in frames))
        shown = [
            frame for frame in frames if places.owner_of(frame[0]) != "xla_dash" and "runpy" not in frame[0]
        ]
        end.stack = [
            f'File "{words.label(file)}", line {n}, in {name}' for file, n, name in shown[:_DEEPEST]
        ][::-1]
