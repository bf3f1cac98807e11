"""Makes a target's own `torch_xla.launch`, `xmp.spawn` or `notebook_launcher` obey nprocs."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch_xla._internal import pjrt

from xla_dash.errors import XlaDashError
from xla_dash.worker.patching import Patcher

Launcher = Callable[[Callable[[int], Any]], None]


def _intercept(patcher: Patcher, launch: Launcher) -> None:
    def spawn(fn: Callable[..., Any], nprocs: Any = None, start_method: str = "", args: Any = ()) -> None:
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
        # The code, not the name: a notebook's function holds its own reference to the launcher.
        real = accelerate.notebook_launcher
        patcher.set(accelerate.launchers, "_xla_dash_launcher", notebook_launcher)
        patcher.callback(setattr, real, "__code__", real.__code__)
        real.__code__ = _forward_to_launcher.__code__

    patcher.set(pjrt, "spawn", spawn)
    patcher.when_imported("accelerate", replace_launcher)


def _forward_to_launcher(*args: Any, **kwargs: Any) -> None:
    globals()["_xla_dash_launcher"](*args, **kwargs)


def run_inline(patcher: Patcher, rank: int, nprocs: int) -> None:
    """In a process that is already a replica, a launch is just a call."""

    def launch(function: Callable[[int], Any]) -> None:
        if nprocs == 1:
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

    with Patcher() as patcher, register_optimizer_step_pre_hook(refuse):
        _intercept(patcher, launch)
        yield
