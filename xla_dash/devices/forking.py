"""Forks the replicas of one host and waits for them."""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
from collections.abc import Callable

# After one replica has ended badly, the others may be waiting for it in a collective.
_GRACE_SECONDS = 20


class ReplicaEnded(Exception):
    def __init__(self, rank: int, code: int) -> None:
        self.rank = rank
        self.code = code


def fork_replicas(replica: Callable[[int], None], nprocs: int) -> None:
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=replica, args=(rank,)) for rank in range(nprocs)]
    for process in processes:
        process.start()
    running = {process.sentinel: rank for rank, process in enumerate(processes)}
    failures: list[ReplicaEnded] = []
    while running:
        # The timeout covers a sentinel that a dead replica's data loader still holds open.
        multiprocessing.connection.wait(list(running), timeout=0.5)
        for sentinel, rank in list(running.items()):
            if (code := processes[rank].exitcode) is not None:
                del running[sentinel]
                failures += [ReplicaEnded(rank, code)] if code else []
        if failures:
            for rank in running.values():
                processes[rank].join(_GRACE_SECONDS if rank == 0 else 1)
                processes[rank].kill()
            raise min(failures, key=lambda failure: failure.code)  # A signal is the cause, not its echo.
