"""Describes a model's inputs from their shapes alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

_DEEPEST = 3
_MOST_INPUTS = 12
_SEQUENCES = (list, tuple)
_MAPPINGS = (dict, Mapping)  # The first is quicker to test for.


class Batch(NamedTuple):
    shapes: tuple[tuple[str, torch.Size], ...] = ()
    samples: int | None = None
    # Positions in the token input, the target's own padding included.
    tokens: int | None = None


def _collect(found: list[tuple[str, torch.Tensor]], name: str, value: Any, depth: int) -> None:
    if isinstance(value, torch.Tensor):
        if len(found) < _MOST_INPUTS and value.shape:
            found.append((name, value))
    elif depth and isinstance(value, _SEQUENCES):
        for index, inner in enumerate(value[:_MOST_INPUTS]):
            _collect(found, f"{name} {index}" if len(value) > 1 else name, inner, depth - 1)
    elif depth and isinstance(value, _MAPPINGS):
        for key, inner in value.items():
            _collect(found, str(key), inner, depth - 1)


def attention_mask(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> torch.Tensor | None:
    """Where it marks the real tokens, as transformers' two-dimensional one does."""
    is_named = args and type(args[0]) is not torch.Tensor and isinstance(args[0], _MAPPINGS)
    named = args[0] if is_named else kwargs
    mask = named.get("attention_mask")
    return mask if type(mask) is torch.Tensor and mask.dim() == 2 else None


def describe(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Batch:
    inputs: list[tuple[str, torch.Tensor]] = []
    if args:
        _collect(inputs, "input", args, _DEEPEST)
    if kwargs:
        _collect(inputs, "", kwargs, _DEEPEST)
    if not inputs:
        return Batch()
    main, shapes = inputs[0][1], []
    for name, tensor in inputs:
        shapes.append((name, tensor.shape))
        if name == "input_ids":
            main = tensor
    shape = main.shape
    is_text = len(shape) > 1 and not main.is_floating_point()
    return Batch(tuple(shapes), shape[0], shape.numel() if is_text else None)
