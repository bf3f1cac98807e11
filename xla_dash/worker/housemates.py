"""On TPU v2 and v3 two replicas are threads of one process, whose libraries they both patch."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator

import torch_xla.runtime as xr

_lock = threading.Lock()


@functools.cache
def _barrier(threads: int) -> threading.Barrier:
    return threading.Barrier(threads)


def meet() -> None:
    """Wait for this process's other replica, if it has one."""
    # Only torch_xla.launch trains outside the main thread, and it has started the runtime by then.
    if threading.current_thread() is not threading.main_thread():
        with _lock:
            barrier = _barrier(xr.addressable_runtime_device_count())
        barrier.wait()


@contextlib.contextmanager
def one_at_a_time() -> Iterator[None]:
    """Nobody goes on, and imports a library, until all have patched."""
    with _lock:
        yield
    meet()
