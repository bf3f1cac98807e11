"""Makes a target's own `torch_xla.launch`, `xmp.spawn` or `notebook_launcher` obey nprocs."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from torch_xla._internal import pjrt

from xla_dash.devices import spawners
from xla_dash.errors import XlaDashError
from xla_dash.worker.patching import Patcher

Launcher = Callable[[Callable[[int], Any]], None]


def _intercept(patcher: Patcher, launch: Launcher) -> None:
    @patcher.wrap(pjrt, "spawn")
    def spawn(
        original: Any, fn: Any, nprocs: Any = None, start_method: str = "spawn", args: Any = ()
    ) -> None:
        if fn is spawners.run_inherited:  # Our own launch, on a TPU.
            original(fn, nprocs, start_method, args)
        else:
            launch(lambda rank: fn(rank, *args))

    def notebook_launcher(
        function: Callable[..., Any],
        args: Any = (),
        num_processes: Any = None,
        mixed_precision: str = "no",
        **_: Any,
    ) -> None:
        os.environ["ACCELERATE_MIXED_PRECISION"] = mixed_precision
        launch(lambda rank: function(*args))

    def replace_launcher(accelerate: ModuleType) -> None:
        patcher.set(accelerate.launchers, "_xla_dash_launcher", notebook_launcher)
        patcher.replace_code(accelerate.notebook_launcher, by=_forward_to_launcher)

    patcher.when_imported("accelerate", replace_launcher)


def _forward_to_launcher(*args: Any, **kwargs: Any) -> None:
    globals()["_xla_dash_launcher"](*args, **kwargs)


def run_inline(patcher: Patcher, rank: int, is_replicated: bool) -> None:
    """In a process that is already a replica, a launch is just a call."""

    def launch(function: Callable[[int], Any]) -> None:
        if not is_replicated:
            pjrt.initialize_singleprocess()
        function(rank)

    _intercept(patcher, launch)


@contextlib.contextmanager
def redirect(launch: Launcher) -> Iterator[None]:
    """In the leader, which must leave the training to the replicas."""
    leader = os.getpid()

    def refuse(*_: Any) -> None:
        if os.getpid() == leader:
            raise XlaDashError(
                "The target has a call of torch_xla.launch or xmp.spawn, but began to train without reaching"
                " it. Give it the arguments that make it launch, or run with --nprocs 1."
            )

    with Patcher() as patcher:
        patcher.update_hook(refuse)
        _intercept(patcher, launch)
        yield
