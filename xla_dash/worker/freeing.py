"""Frees the host's copy of a model weight by weight, as it moves to the device."""

from __future__ import annotations

import ctypes
import functools
import mmap
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import torch

from xla_dash.worker import xla
from xla_dash.worker.patching import patch
from xla_dash.worker.recorder import harmless

if TYPE_CHECKING:
    from xla_dash.worker.session import Session

_LARGE_BYTES = 2**20
_Convert = Callable[[torch.Tensor], torch.Tensor]


class _Freeing:
    """Stands in for the function that `Module.to` applies to each weight."""

    def __init__(self, session: Session, convert: _Convert) -> None:
        self.recorder = session.recorder
        self._device, self._convert = session.job.device, convert

    def __call__(self, weight: torch.Tensor) -> torch.Tensor:
        moved = self._convert(weight)
        self._free(weight, moved)
        return moved

    @harmless
    def _free(self, weight: torch.Tensor, moved: torch.Tensor) -> None:
        is_plain = type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.layout == torch.strided
        if not (is_plain and weight.is_cpu and weight.nbytes >= _LARGE_BYTES and xla.on_device(moved)):
            return
        first = weight.data_ptr() + -weight.data_ptr() % mmap.PAGESIZE
        size = (weight.data_ptr() + weight.nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE
        if any(first in pages and first + size <= pages.stop for pages in self._unchanged_files):
            ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
        if not xla.is_spmd() and not xla.pending([moved])[0]:
            self._device.await_upload(moved)

    @functools.cached_property
    def _unchanged_files(self) -> list[range]:
        """Addresses whose pages can be dropped with no loss: the next read takes them from the file."""
        return [
            range(*(int(address, 16) for address in mapping.addr.split("-")))
            for mapping in psutil.Process().memory_maps(grouped=False)
            if mapping.size >= _LARGE_BYTES
            and not (mapping.anonymous or mapping.swap)
            and Path(mapping.path).is_file()
        ]


@patch("free-while-moving", "torch")
def free_while_moving(session: Session, _: Any) -> None:
    """A mapped checkpoint leaves host RAM weight by weight, and not only once the last one has moved."""

    @session.patcher.wrap(torch.nn.Module, "_apply")
    def apply(original: Callable[..., Any], module: Any, fn: _Convert, *args: Any, **kwargs: Any) -> Any:
        if session.probe.activity == "moving" and not isinstance(fn, _Freeing):
            fn = _Freeing(session, fn)
        return original(module, fn, *args, **kwargs)


PATCHES = [free_while_moving]
