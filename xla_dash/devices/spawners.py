"""Two ways to fork the replicas of one host. Each returns the bad exit codes, by process id."""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.process import BaseProcess

# After one replica has ended badly, the others may be waiting for it in a collective.
_GRACE_SECONDS = 20
# torch_xla.launch pickles its function even when it forks, so the replica travels by inheritance.
_inherited: list[Callable[[int], int]] = []


def fork_replicas(replica: Callable[[int], int], nprocs: int) -> dict[int, int]:
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=lambda rank=rank: sys.exit(replica(rank))) for rank in range(nprocs)]
    for process in processes:
        process.start()
    while running := [process for process in processes if process.exitcode is None]:
        if any(process.exitcode for process in processes):
            break
        # The timeout covers a sentinel that a dead replica's data loader still holds open.
        multiprocessing.connection.wait([process.sentinel for process in running], timeout=0.5)
    failures = {process.pid or 0: process.exitcode for process in processes if process.exitcode}
    for process in running:
        process.join(_GRACE_SECONDS if process is processes[0] else 1)
        process.kill()
    return failures


def run_inherited(rank: int) -> None:
    # The pool would wait for the other replicas, which wait for this one. It does notice a death.
    if code := _inherited[-1](rank):
        sys.stdout.flush()
        os._exit(code)


def launch_through_torch_xla(replica: Callable[[int], int]) -> dict[int, int]:
    import torch_xla

    seen: set[BaseProcess] = set()
    over = threading.Event()
    # The pool keeps its processes, and so their exit codes, to itself.
    earlier = set(multiprocessing.active_children())

    def collect() -> None:
        while not over.wait(0.05):
            seen.update(set(multiprocessing.process._children) - earlier)  # type: ignore[attr-defined]

    threading.Thread(target=collect, name="xla_dash replicas", daemon=True).start()
    _inherited.append(replica)
    try:
        torch_xla.launch(run_inherited, start_method="fork")
    except BrokenProcessPool:
        # SIGTERM is the pool ending the others.
        return {p.pid or 0: p.exitcode for p in seen if p.exitcode and p.exitcode != -signal.SIGTERM} or {
            0: 1
        }
    finally:
        over.set()
    return {}
