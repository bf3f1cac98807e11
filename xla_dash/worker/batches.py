"""Describes a model's inputs from their shapes alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

_DEEPEST = 3
_MOST_INPUTS = 12


class Batch(NamedTuple):
    shapes: tuple[tuple[str, torch.Size], ...] = ()
    samples: int | None = None
    # Positions in the token input, the target's own padding included.
    tokens: int | None = None


def _tensors(name: str, value: Any, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        if value.dim():
            yield name, value
    elif depth and isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _tensors(str(key), inner, depth - 1)
    elif depth and isinstance(value, list | tuple):
        for index, inner in enumerate(value[:_MOST_INPUTS]):
            yield from _tensors(f"{name} {index}" if len(value) > 1 else name, inner, depth - 1)


def attention_mask(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> torch.Tensor | None:
    """Where it marks the real tokens, as transformers' two-dimensional one does."""
    named = args[0] if args and isinstance(args[0], Mapping) else kwargs
    mask = named.get("attention_mask")
    return mask if type(mask) is torch.Tensor and mask.dim() == 2 else None


def describe(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Batch:
    inputs = [*_tensors("input", args, _DEEPEST), *_tensors("", kwargs, _DEEPEST)][:_MOST_INPUTS]
    if not inputs:
        return Batch()
    main = dict(inputs).get("input_ids", inputs[0][1])
    is_text = main.dim() > 1 and not main.is_floating_point()
    return Batch(
        tuple((name, t.shape) for name, t in inputs), main.shape[0], main.numel() if is_text else None
    )
