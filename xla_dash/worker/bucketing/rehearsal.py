"""Runs a device model on the host, to see whether padding changes its outputs.

Weights cross over one operation at a time, so it needs no second copy of the model and no compile.
"""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from xla_dash.worker import xla

# Relative to the largest value of each output. fp32 sums in another order stay well below it.
_TOLERANCE = 5e-5
_NARROW = (torch.bfloat16, torch.float16)
_METADATA = {"size", "dim", "numel", "is_floating_point", "element_size", "__len__", "__hash__"}
_TENSOR_PROPERTIES = {"data", "T", "mT"}
_RANDOM = {
    "rand",
    "randn",
    "randint",
    "randperm",
    "bernoulli",
    "bernoulli_",
    "uniform_",
    "normal_",
    "multinomial",
}
_CPU = torch.device("cpu")

# Which dimensions of which output leaves grew with the padding.
Growth = tuple[tuple[int, int], ...]


def _read(tensor: torch.Tensor) -> torch.Tensor:
    """Reading a pending tensor, or a view of a weight, would make the next graph differ from later ones."""
    return xla.to_host([tensor.clone() if xla.pending([tensor])[0] else tensor])[0].detach()


def _to_host(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        hosted = _read(value) if xla.on_device(value) else value
        hosted = hosted.float() if hosted.dtype in _NARROW else hosted
        if isinstance(value, torch.nn.Parameter) and hosted.is_floating_point() and not hosted.any():
            # A bias or an adapter that starts at zero would hide what it will do once trained.
            return 0.05 * torch.randn(
                hosted.shape, dtype=hosted.dtype, generator=torch.Generator().manual_seed(0)
            )
        return hosted
    if isinstance(value, torch.device | str) and str(value).partition(":")[0] == "xla":
        return _CPU
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value


class _OnHost(TorchFunctionMode):
    """fp32 on the CPU with no dropout. It leaves the global generator alone: data loaders share it."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in _METADATA:
            return function(*args, **(kwargs or {}))
        if name == "__get__" and function.__self__.__name__ not in _TENSOR_PROPERTIES:
            return False if function.__self__.__name__ == "is_xla" else _to_host(function(*args))
        args, kwargs = pytree.tree_map(_to_host, (args, kwargs or {}))
        if "dropout" in name:
            return args[0]
        if name == "multi_head_attention_forward":
            kwargs["training"] = False
        elif name == "scaled_dot_product_attention":
            args, kwargs = (
                ((*args[:4], 0.0, *args[5:]), kwargs)
                if len(args) > 4
                else (args, {**kwargs, "dropout_p": 0.0})
            )
        elif name in _RANDOM:
            kwargs["generator"] = self._generator
        elif name in ("rand_like", "randn_like"):
            return getattr(torch, name.removesuffix("_like"))(args[0].shape, generator=self._generator)
        return function(*args, **kwargs)


@contextlib.contextmanager
def _state_kept(model: torch.nn.Module) -> Iterator[None]:
    """Undoes what a forward pass leaves on a module, such as a cached table or a call counter."""
    saved = [(module, dict(vars(module))) for module in model.modules()]
    for module, attributes in saved:
        vars(module).update({k: copy.copy(v) for k, v in attributes.items() if isinstance(v, dict | list)})
        if isinstance(module, torch.nn.RNNBase):
            module.dropout = 0.0
    try:
        yield
    finally:
        for module, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)


def rehearse(function: Callable[..., Any], model: torch.nn.Module, args: Any, kwargs: Any) -> list[Any]:
    """The leaves of what `function` returns."""
    with warnings.catch_warnings(action="ignore"), _state_kept(model), torch.no_grad(), _OnHost():
        return pytree.tree_leaves(function(*args, **kwargs))


def has_batch_norm(model: torch.nn.Module) -> bool:
    """Its running statistics would take in the padding, whatever the outputs say."""
    return any(
        isinstance(part, torch.nn.modules.batchnorm._BatchNorm) and part.training for part in model.modules()
    )


def is_loss(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.dim() == 0 and leaf.is_floating_point()


def compare(plain: list[Any], padded: list[Any], size: int, edge: int) -> Growth | None:
    """How the outputs grew when an axis went from `size` to `edge`; None if their values changed."""
    if len(plain) != len(padded):
        return None
    growth = []
    for index, (before, after) in enumerate(zip(plain, padded, strict=True)):
        if isinstance(before, int | float):
            before, after = torch.tensor(before), torch.tensor(after)
        if not isinstance(before, torch.Tensor):
            continue
        if before.dim() != after.dim():
            return None
        for dimension, sizes in enumerate(zip(before.shape, after.shape, strict=True)):
            if sizes == (size, edge):
                growth.append((index, dimension))
                after = after.narrow(dimension, 0, size)
        if before.shape != after.shape or not _close(before, after):
            return None
    return tuple(growth)


def _close(before: torch.Tensor, after: torch.Tensor) -> bool:
    if not before.is_floating_point() or not before.numel():
        return torch.equal(before, after)
    scale = float(before.nan_to_num(0.0, 0.0, 0.0).abs().max())
    return torch.allclose(before, after, rtol=0.0, atol=_TOLERANCE * scale, equal_nan=True)
