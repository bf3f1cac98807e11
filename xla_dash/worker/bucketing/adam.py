"""Adam's update as one prebuilt XLA computation a weight, in place of eight traced operations.

Its rates enter as one small input, so a learning rate of 0 or 1 is no longer compiled into the graph.
"""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from xla_dash.worker.bucketing import prebuilt
from xla_dash.worker.bucketing.graphs import is_bucketing
from xla_dash.worker.patching import patch

if TYPE_CHECKING:
    from xla_dash.worker.session import Session


class Rates(NamedTuple):
    """weight * kept - step_size * mean / (sqrt(square) / correction + eps), with gradient + l2 * weight."""

    kept: float
    l2: float
    mean_share: float
    square_kept: float
    square_share: float
    correction: float
    eps: float
    step_size: float


@prebuilt.computation
def _adam(weight: Any, gradient: Any, mean: Any, square: Any, rates: Any) -> list[Any]:
    r = Rates(*(rates.slice([i], [i + 1]).reshape([]) for i in range(len(Rates._fields))))
    gradient = gradient + weight * r.l2
    mean = mean + (gradient - mean) * r.mean_share
    square = square * r.square_kept + gradient * gradient * r.square_share
    weight = weight * r.kept - mean / (square.sqrt() / r.correction + r.eps) * r.step_size
    return [weight, mean, square]


def update(weights: Sequence[tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, Rates]]) -> None:
    """Each of `weights` is (weight, gradient, mean, square, rates)."""
    sent: dict[Rates, torch.Tensor] = {}
    for weight, gradient, mean, square, rates in weights:
        if rates not in sent:
            sent[rates] = torch.tensor(rates, dtype=torch.float32).to(weight.device)
        prebuilt.assign((weight, mean, square), _adam(weight, gradient, mean, square, sent[rates]))


@patch("one-op-adam", "torch", ">=2.7", when=is_bucketing)
def fuse_adam(session: Session, _: Any) -> None:
    """Tracing Adam's update takes a quarter of a small model's step, and recompiles when the rate is 0."""

    @session.patcher.wrap(importlib.import_module("torch.optim.adam"), "_single_tensor_adam")
    def step(original: Callable[..., None], *lists: Any, **options: Any) -> None:
        weights, gradients, means, squares, _, counts = lists
        lr, beta1, beta2, decay = (options[name] for name in ("lr", "beta1", "beta2", "weight_decay"))
        unusual = any(options[name] for name in ("amsgrad", "maximize", "capturable", "differentiable"))
        if unusual or any(map(torch.is_tensor, (lr, beta1, beta2))) or not prebuilt.takes([*weights, *means]):
            return original(*lists, **options)

        @functools.cache
        def rates(count: float) -> Rates:
            kept, l2 = (1 - lr * decay, 0.0) if options["decoupled_weight_decay"] else (1.0, decay)
            correction, step_size = math.sqrt(1 - beta2**count), lr / (1 - beta1**count)
            return Rates(kept, l2, 1 - beta1, beta2, 1 - beta2, correction, options["eps"], step_size)

        stepped = [rates(count.add_(1).item()) for count in counts]
        return update(list(zip(weights, gradients, means, squares, stepped, strict=True)))


PATCHES = [fuse_adam]
