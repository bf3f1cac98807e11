"""Lets widgets hear their clicks while a cell waits.

A kernel reads no message until the running cell ends (jupyter-widgets/ipywidgets#3468). So we read its
socket ourselves, answer widget messages, and hand all others back in order afterwards. This rests on
ipykernel's private attributes; where they differ, clicks wait as usual and an interrupt still stops a run.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

_POLLIN = 1
# The last two are how a reloaded page finds the kernel and its widgets again.
_ANSWERED = {"comm_msg", "comm_open", "comm_close", "comm_info_request", "kernel_info_request"}


class _Listener:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        if thread := getattr(kernel, "shell_channel_thread", None):  # ipykernel 7
            self._stream = thread.manager._shell_channel_to_main.to_stream
            self._replies = thread.manager.get_subshell_to_shell_channel_socket(None)
        else:
            self._stream = self._replies = kernel.shell_stream
        self._deliver = self._stream._recv_callback
        self._cell = (kernel._parent_ident["shell"], kernel.get_parent("shell"))
        self._deferred: list[Any] = []

    def listen(self) -> None:
        received: list[Any] = []
        self._stream._recv_callback = received.append
        try:
            self._stream.flush(_POLLIN)
        finally:
            self._stream._recv_callback = self._deliver
        for frames in received:
            if not self._answer(frames):
                self._deferred.append(frames)

    def _answer(self, frames: Any) -> bool:
        kernel = self._kernel
        try:
            identities, parts = kernel.session.feed_identities(frames, copy=False)
        except ValueError:
            return False  # One of the kernel's notes to itself.
        # Only the header at first: a message can be deserialized once, as a guard against replays.
        if kernel.session.unpack(parts[1].bytes)["msg_type"] not in _ANSWERED:
            return False
        message = kernel.session.deserialize(parts, content=True, copy=False)
        kernel.set_parent(identities, message)
        try:
            result = kernel.shell_handlers[message["msg_type"]](self._replies, identities, message)
            if inspect.iscoroutine(result):
                with contextlib.suppress(StopIteration):
                    result.send(None)  # These handlers never suspend.
        finally:
            # The front end holds back a widget's next message until it sees this one's "idle".
            kernel._publish_status("idle", "shell")
            kernel.set_parent(*self._cell)
            kernel._publish_status("busy", "shell")
        if self._replies is self._stream:
            self._stream.flush(2)  # POLLOUT
        return True

    def hand_back(self) -> None:
        for frames in self._deferred:
            if inspect.isawaitable(result := self._deliver(frames)):
                asyncio.ensure_future(result)  # noqa: RUF006, as the kernel's lock holds on to it


@contextlib.contextmanager
def heard(kernel: Any) -> Iterator[Callable[[], None]]:
    """Yields a function that handles the clicks that have come in."""
    listener = None
    if threading.current_thread() is threading.main_thread():
        with contextlib.suppress(AttributeError, KeyError):
            listener = _Listener(kernel)
    try:
        yield listener.listen if listener else lambda: None
    finally:
        if listener:
            listener.hand_back()
