"""The warm parent: imports third-party libraries once, never starts XLA, and forks a worker a run.

A supervisor sends the modules to preload and four descriptors: a channel, the worker's output, the job
and the pickled code. The channel answers with the worker's id and later its exit code. When the
supervisor's end of it closes, the worker's whole process group is killed.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.util
import os
import select
import signal
import socket
import sys
from pathlib import Path


def _preload(modules: list[str]) -> None:
    for module in modules:
        # The worker repeats a failed import, where the error has somewhere to go.
        with contextlib.suppress(Exception):
            spec = importlib.util.find_spec(module.partition(".")[0])
            # A checkout of a library is code that the user may edit between runs.
            if spec and spec.origin and {"site-packages", "dist-packages"} & set(Path(spec.origin).parts):
                importlib.import_module(module)
    gc.freeze()  # Collections in a worker would otherwise copy every page that it shares with us.


def _tell(channel: socket.socket, number: int) -> None:
    with contextlib.suppress(OSError):
        channel.send(b"%d" % number)


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def serve(control: socket.socket) -> list[int] | None:
    """Returns a worker's descriptors in that worker, and None in the parent once nobody needs it."""
    _preload(["torch", "torch_xla"])
    channels: dict[int, socket.socket] = {}
    wanted = True
    while wanted or channels:
        watched = [*channels.values(), *([control] if wanted else [])]
        readable = select.select(watched, [], [], 0.02 if channels else None)[0]
        for pid, channel in list(channels.items()):
            if channel in readable:
                _kill_group(pid)
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                # Before the id is released: data loaders and other ranks must not outlive their leader.
                _kill_group(pid)
                _tell(channel, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                channels.pop(pid).close()
        if control in readable:
            request, descriptors, _, _ = socket.recv_fds(control, 4096, 4)
            if not descriptors:
                wanted = False
                continue
            channel = socket.socket(fileno=descriptors.pop(0))
            _preload(request.decode().split(",")[1:])
            pid = os.fork()
            if pid == 0:
                for inherited in (control, channel, *channels.values()):
                    inherited.close()
                os.setpgid(0, 0)
                return descriptors
            with contextlib.suppress(OSError):  # The worker does the same; whoever is first wins.
                os.setpgid(pid, pid)
            for descriptor in descriptors:
                os.close(descriptor)
            channels[pid] = channel
            _tell(channel, pid)
    return None


if __name__ == "__main__":
    given = serve(socket.socket(fileno=int(sys.argv[1])))
    if given is None:
        os._exit(0)  # Tearing torch down takes a second, and there is nothing to save.
    from xla_dash.worker.main import main

    main(*given)
