"""XLA computations that are built once, and then traced as a single operation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_builder as xb

from xla_dash.worker import xla


def takes(tensors: Sequence[torch.Tensor]) -> bool:
    """Only plain float32 tensors on the device. Under SPMD a result would lose its sharding."""
    return (
        bool(tensors)
        and not xla.is_spmd()
        and all(
            type(tensor) in (torch.Tensor, torch.nn.Parameter)
            and xla.on_device(tensor)
            and tensor.dtype == torch.float32
            for tensor in tensors
        )
    )


def computation(build: Callable[..., list[Any]]) -> Callable[..., list[torch.Tensor]]:
    """Turns a function of XLA's builder operations into one of tensors. It has no gradient."""
    name = build.__name__.strip("_")

    @functools.cache
    def built(*shapes: torch.Size) -> Any:
        arguments = [xb.mkshape(xb.Type.F32, list(shape)) for shape in shapes]
        return xb.create_computation(name, lambda *inputs: xb.Op.tuple(build(*inputs)), arguments)

    def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
        graph = built(*(tensor.shape for tensor in tensors))
        return list(torch_xla._XLAC._xla_user_computation(f"xla::{name}", list(tensors), graph))

    return call


@torch.no_grad()
def assign(tensors: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)
