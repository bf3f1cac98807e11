"""The norm of all gradients, and their scaling, as one prebuilt XLA computation each."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch_xla.core.xla_builder as xb

from xla_dash.worker.bucketing import prebuilt
from xla_dash.worker.bucketing.graphs import is_bucketing
from xla_dash.worker.patching import patch

if TYPE_CHECKING:
    from xla_dash.worker.session import Session


@prebuilt.computation
def _norm(*tensors: Any) -> list[Any]:
    zero = xb.Op.zero(tensors[0].builder(), xb.Type.F32)
    squares = [(tensor * tensor).reduce_all(zero, operator.add) for tensor in tensors]
    return [functools.reduce(operator.add, squares).sqrt()]


@prebuilt.computation
def _scaled(factor: Any, *tensors: Any) -> list[Any]:
    return [tensor * factor for tensor in tensors]


def norm(gradients: Sequence[torch.Tensor]) -> torch.Tensor:
    return _norm(*gradients)[0]


def scale(gradients: Sequence[torch.Tensor], factor: torch.Tensor) -> None:
    prebuilt.assign(gradients, _scaled(factor.reshape([]), *gradients))


def limit(gradients: Sequence[torch.Tensor], max_norm: float, total_norm: torch.Tensor) -> None:
    scale(gradients, (float(max_norm) / (total_norm + 1e-6)).clamp(max=1.0))


def of(weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [weight.grad for weight in weights if weight.grad is not None]


def listed(tensors: torch.Tensor | Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _is_usual(norm_type: Any = 2, error_if_nonfinite: bool = False, foreach: bool | None = None) -> bool:
    return float(norm_type) == 2 and not error_if_nonfinite and not foreach


@patch("one-op-clipping", "torch", ">=2.7", when=is_bucketing)
def fuse_clipping(session: Session, _: Any) -> None:
    """Gradient clipping traces several operations for every weight: a tenth of a small model's step."""
    wrap, utils = session.patcher.wrap, torch.nn.utils

    @wrap(utils, "clip_grad_norm_")
    def clip(original: Callable[..., Any], parameters: Any, max_norm: Any, *args: Any, **kwargs: Any) -> Any:
        weights = listed(parameters)
        if not (_is_usual(*args, **kwargs) and prebuilt.takes(gradients := of(weights))):
            return original(weights, max_norm, *args, **kwargs)
        total = norm(gradients)
        factor = float(max_norm) / (total + 1e-6)
        # torch-xla's version of this function, unlike torch's, scales by 1 where the norm is NaN.
        scale(gradients, torch.where(factor < 1, factor, torch.ones_like(factor)))
        return total

    # Accelerate calls the two halves.
    @wrap(utils, "get_total_norm")
    def measure(original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = listed(tensors)
        if _is_usual(*args, **kwargs) and prebuilt.takes(tensors):
            return norm(tensors)
        return original(tensors, *args, **kwargs)

    @wrap(utils, "clip_grads_with_norm_")
    def clip_to(
        original: Callable[..., None], parameters: Any, max_norm: Any, total_norm: Any, foreach: Any = None
    ) -> None:
        weights = listed(parameters)
        if foreach or not (gradients := of(weights)) or not prebuilt.takes([*gradients, total_norm]):
            return original(weights, max_norm, total_norm, foreach)
        return limit(gradients, max_norm, total_norm)


PATCHES = [fuse_clipping]
