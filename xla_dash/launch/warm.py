"""Keeps a warm parent for this process: workers fork from it and skip the slow imports."""

from __future__ import annotations

import contextlib
import os
import site
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from xla_dash.launch import memory

IDLE_SECONDS = 900
_SHORT_OF_RAM = 0.15
_PRELOADS = {"transformers": "transformers.trainer_seq2seq", "accelerate": "accelerate"}
# No import reads these, so they may differ between a parent and its worker.
VOLATILE_VARIABLES = ("XLA_DASH_SKIP_PATCHES", "PYTEST_CURRENT_TEST", "_", "OLDPWD", "PWD")


@dataclass(frozen=True)
class Lease:
    descriptor: int
    pid: int
    preload: list[str]


class _Parent:
    def __init__(self, environment: dict[str, str], key: object) -> None:
        self.key = key
        self.last_used = time.monotonic()
        self.socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self.process = subprocess.Popen(
                python_command("xla_dash.launch.warm_parent", str(theirs.fileno())),
                pass_fds=[theirs.fileno()],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        threading.Thread(target=self._retire_in_time, name="xla_dash warm parent", daemon=True).start()

    @property
    def retired(self) -> bool:
        return self.socket.fileno() < 0 or self.process.poll() is not None

    def _retire_in_time(self) -> None:
        """Closing the socket lets the parent exit as soon as its last run has ended."""
        while not self.retired:
            time.sleep(1)
            if time.monotonic() - self.last_used > IDLE_SECONDS or memory.free_share() < _SHORT_OF_RAM:
                break
        with _lock:
            self.socket.close()
        self.process.wait()


_lock = threading.Lock()
_parent: _Parent | None = None


def python_command(module: str, *args: str) -> list[str]:
    # -P keeps a user's `random.py` or `torch/` in the working folder out of our own imports.
    return [sys.executable, "-P", "-m", module, *args]


@contextlib.contextmanager
def lease(environment: dict[str, str], names: set[str]) -> Iterator[Lease]:
    """A parent whose imports are those that a fresh Python would make for a target that uses `names`."""
    global _parent
    # A target that sets HF_HOME or the like must do so before transformers is imported.
    sets_variables = bool(names & {"environ", "putenv", "load_dotenv"})
    preload = [] if sets_variables else [module for name, module in _PRELOADS.items() if name in names]
    stable = {name: value for name, value in environment.items() if name not in VOLATILE_VARIABLES}
    installs = [Path(p).stat().st_mtime for p in site.getsitepackages() if Path(p).exists()]
    key = (stable, installs, sets_variables, os.getpid())
    with _lock:
        if _parent is None or _parent.retired or _parent.key != key:
            if _parent is not None:
                _parent.socket.close()
            _parent = _Parent(environment, key)
        _parent.last_used = time.monotonic()
        yield Lease(_parent.socket.fileno(), _parent.process.pid, preload)
