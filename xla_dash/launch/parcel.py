"""The file that carries a notebook's code and data to the workers.

Large arrays and tensors lie outside the pickle, and workers map them. So they cost one copy, however many
workers there are, and a worker's changes stay its own.
"""

from __future__ import annotations

import ctypes
import marshal
import mmap
import os
import pickle
import struct
import sys
import types
from typing import IO, Any

import cloudpickle
import numpy as np

_LARGE_BYTES = 2**20
_FOOTER = struct.Struct("Q")


def _rebuild_storage(buffer: memoryview, dtype: Any) -> Any:
    import torch

    return torch.TypedStorage(
        wrap_storage=torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage(),
        dtype=dtype,
        _internal=True,
    )


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            # Keeps the file name, which newer cloudpickle drops and tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.TypedStorage:
            storage = value._untyped_storage
            if storage.device.type == "cpu" and storage.nbytes() >= _LARGE_BYTES:
                # Not numpy(), which would forbid the notebook's own tensor to be resized.
                view: Any = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
                view.owner = storage
                return _rebuild_storage, (pickle.PickleBuffer(view), value.dtype)
        return super().reducer_override(value)


def write(payload: Any, file: IO[bytes]) -> None:
    buffers: list[pickle.PickleBuffer] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LARGE_BYTES:
            return True
        buffers.append(buffer)
        return False

    _Pickler(file, protocol=5, buffer_callback=is_small).dump(payload)
    spans: dict[tuple[int, int], tuple[int, int]] = {}
    order = []
    for buffer in buffers:
        # Views of one tensor, such as the rows of a data set, each bring the whole of its storage.
        view = buffer.raw()
        key = (np.frombuffer(view, np.uint8).ctypes.data, view.nbytes)
        if key not in spans:
            start = file.seek(-file.tell() % mmap.PAGESIZE, os.SEEK_CUR)
            spans[key] = (start, start + file.write(view))
        order.append(spans[key])
    index = file.tell()
    pickle.dump(order, file)
    file.write(_FOOTER.pack(index))


def read(descriptor: int) -> Any:
    mapped = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    os.close(descriptor)
    view = memoryview(mapped)
    order = pickle.loads(view[_FOOTER.unpack(view[-_FOOTER.size :])[0] :])
    payload = pickle.loads(view, buffers=[view[start:end] for start, end in order])
    # The pickle itself has been copied into objects by now.
    mapped.madvise(mmap.MADV_DONTNEED, 0, min((start for start, _ in order), default=len(view)))
    return payload
