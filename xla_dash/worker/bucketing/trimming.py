"""Gives the caller a padded call's outputs at their true sizes."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch.utils import _pytree as pytree

from xla_dash.errors import XlaDashError
from xla_dash.worker import xla


class Trimmed(torch.Tensor):
    """Stands for a slice of a padded output, and takes the slice only when it is used.

    An unused slice would still be a live tensor, whose size is part of the graph: a compile a size.
    """

    _padded: torch.Tensor
    _sizes: dict[int, int]

    @staticmethod
    def of(padded: torch.Tensor, sizes: dict[int, int]) -> Trimmed:
        stand_in = padded.as_subclass(Trimmed)
        stand_in._padded, stand_in._sizes = padded, sizes
        return stand_in

    def _sliced(self) -> torch.Tensor:
        if not self._sizes:
            return self._padded
        # With no gradient to carry, the host can slice, and no graph sees the true size.
        on_host = not self._padded.requires_grad
        tensor = self._padded.cpu() if on_host else self._padded
        for dimension, size in self._sizes.items():
            tensor = tensor.narrow(dimension, 0, size)
        if on_host:
            tensor = tensor.contiguous().to(self._padded.device)
            self._padded, self._sizes = tensor, {}
        return tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(Trimmed, Trimmed._sliced, (args, kwargs or {}))
        return function(*args, **kwargs)


class _PaddedCache:
    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise XlaDashError("This cache holds padded positions. Pass use_cache=True to get an unpadded one.")


def trim(output: Any, sizes: dict[int, dict[int, int]]) -> Any:
    """`sizes` gives, for a leaf of `output`, the true size of each dimension that was padded."""
    leaves, structure = pytree.tree_flatten(output)
    if sizes and not torch.is_grad_enabled():
        xla.compute_everything()
    for index, leaf in enumerate(leaves):
        if index in sizes:
            leaves[index] = Trimmed.of(leaf, sizes[index])
        elif hasattr(leaf, "get_seq_length"):
            leaves[index] = _PaddedCache()
    return pytree.tree_unflatten(leaves, structure)


def is_opaque(leaf: Any) -> bool:
    """Whether an output may hide padded tensors from `trim`."""
    return not isinstance(leaf, torch.Tensor | int | float | str | None) and not hasattr(
        leaf, "get_seq_length"
    )
