"""A model's way onto the device: replicas take turns, and the host copy is freed."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from xla_dash.worker.patching import patch

if TYPE_CHECKING:
    from xla_dash.worker.session import Session

# A turn ends by itself, since its holder may be waiting in a collective for a replica that wants it.
_IDLE_SECONDS = 1.0
# After a model is loaded or built, its turn is kept this long for the move.
_KEPT_SECONDS = 10.0
_LARGE_BYTES = 4 * 2**20


def watch_moves(session: Session, _: Any) -> None:
    @session.patcher.wrap(torch.nn.Module, "to")
    def move(original: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not _leaves_host(module, args, kwargs) or not session.is_caller:
            return original(module, *args, **kwargs)
        with session.doing("moving"):
            for callback in session.before_move:
                callback(module)
            moved = original(module, *args, **kwargs)
            _release_freed_memory()
            return moved


def _leaves_host(module: torch.nn.Module, args: Any, kwargs: Any) -> bool:
    device = torch._C._nn._parse_to(*args, **kwargs)[0]
    return (
        device is not None and device.type == "xla" and any(weight.is_cpu for weight in module.parameters())
    )


def _release_freed_memory() -> None:
    """glibc keeps freed blocks for later, where no other replica can use them."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class _Turn:
    def __init__(self, session: Session) -> None:
        self._session = session
        # The folder itself, which needs no room on the disk.
        self._lock = os.open(session.job.scratch, os.O_RDONLY)
        self._guard = threading.Lock()
        self._held = False
        self._depth = 0
        self._used_at = self._busy_at = self._cpu = 0.0

    def take(self) -> None:
        with self._guard:
            self._used_at = self._busy_at = time.monotonic()
            if self._held:
                return
        with self._session.doing("waiting"):
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        self._used_at = self._busy_at = time.monotonic()
        self._held = True

    @contextlib.contextmanager
    def using(self) -> Iterator[None]:
        self.take()
        self._depth += 1
        try:
            yield
        finally:
            self._used_at = time.monotonic()
            self._depth -= 1

    def end(self) -> None:
        if self._held:
            self._held = False
            fcntl.flock(self._lock, fcntl.LOCK_UN)

    def end_if_unused(self) -> None:
        now, cpu = time.monotonic(), time.process_time()
        if cpu - self._cpu > 0.02:
            self._busy_at = now
        self._cpu = cpu
        with self._guard:
            patience = _KEPT_SECONDS if self._depth else _IDLE_SECONDS  # Reading a slow disk looks idle.
            if now - self._busy_at > patience or (not self._depth and now - self._used_at > _KEPT_SECONDS):
                self.end()


@patch("load-in-turns", "torch", when=lambda session: session.job.nprocs > 1)
def take_turns(session: Session, _: Any) -> None:
    """Replicas take turns to load a large model and move it, so that the host holds one copy at a time."""
    turn, patcher = _Turn(session), session.patcher
    patcher.callback(turn.end)
    session.recorder.every_period(turn.end_if_unused)
    session.before_training_call.append(lambda model: turn.end())

    def registered(module: Any, name: str, weight: torch.Tensor | None) -> None:
        is_large = type(weight) is torch.nn.Parameter and weight.is_cpu and weight.nbytes >= _LARGE_BYTES
        if is_large and session.is_caller and not session.probe.updates:
            turn.take()

    patcher.enter_context(torch.nn.modules.module.register_module_parameter_registration_hook(registered))

    @patcher.wrap(torch.nn.Module, "to")
    def move(original: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not _leaves_host(module, args, kwargs) or not session.is_caller:
            return original(module, *args, **kwargs)
        with turn.using():
            moved = original(module, *args, **kwargs)
            _release_freed_memory()
        turn.end()
        return moved

    def watch_loading(modeling: Any) -> None:
        load = modeling.PreTrainedModel.from_pretrained.__func__

        def from_pretrained(kind: type, *args: Any, **kwargs: Any) -> Any:
            with turn.using() if session.is_caller else contextlib.nullcontext():
                return load(kind, *args, **kwargs)

        patcher.set(modeling.PreTrainedModel, "from_pretrained", classmethod(from_pretrained))

    patcher.when_imported("transformers.modeling_utils", watch_loading)


ADAPTERS: list[tuple[str, Callable[[Session, Any], None]]] = [("torch", watch_moves)]
PATCHES = [take_turns]
