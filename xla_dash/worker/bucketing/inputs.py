"""A model call's inputs: which of their dimensions belong together, and what to pad them with."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

IGNORED_LABEL = -100
_MOST_TRIALS = 8
_PLAIN = (bool, int, float, str, type(None))

# Dimensions that must grow together, each as (index of the input, dimension).
Axis = tuple[tuple[int, int], ...]
Fills = tuple[float | None, ...]


@dataclass(frozen=True)
class Inputs:
    """The leaves of (args, kwargs), with the batch's tensors apart."""

    leaves: list[Any]
    structure: Any
    positions: list[int]
    names: list[str]

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        pairs, structure = pytree.tree_flatten_with_path((args, kwargs))
        positions = [i for i, (_, leaf) in enumerate(pairs) if isinstance(leaf, torch.Tensor) and leaf.dim()]
        names = [str(getattr(pairs[at][0][-1], "key", f"input {n}")) for n, at in enumerate(positions)]
        return Inputs([leaf for _, leaf in pairs], structure, positions, names)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [self.leaves[position] for position in self.positions]

    @property
    def signature(self) -> tuple[Any, ...]:
        """What, sizes aside, may change the model's path or the layout of its output."""
        flags = tuple(leaf for leaf in self.leaves if isinstance(leaf, bool | str | None))
        return (tuple(self.names), tuple((t.dim(), t.dtype) for t in self.tensors), flags)

    def obstacle(self) -> str | None:
        """Why this call cannot be padded, if it cannot."""
        for leaf in self.leaves:
            if not isinstance(leaf, (torch.Tensor, *_PLAIN)):
                return f"the model is given a {type(leaf).__name__}, which xla_dash cannot look into"
        if len({tensor.shape[0] for tensor in self.tensors}) > 1:
            return "its inputs do not all have the batch as their first dimension"
        return None

    def rebuild(self, tensors: list[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        leaves = list(self.leaves)
        for position, tensor in zip(self.positions, tensors, strict=True):
            leaves[position] = tensor
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return args, kwargs

    def rows(self) -> Axis:
        return tuple((index, 0) for index in range(len(self.positions)))

    def text_axes(self, model: torch.nn.Module) -> list[Axis]:
        """The lengths of a call that follows transformers' naming; none for any other."""
        tensors = dict(zip(self.names, self.tensors, strict=True))
        if "input_ids" not in tensors or "attention_mask" not in tensors or tensors["input_ids"].dim() < 2:
            return []
        has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        source, target = [], []
        for index, (name, tensor) in enumerate(zip(self.names, self.tensors, strict=True)):
            if has_decoder and (name.startswith("decoder_") or name == "labels") and tensor.dim() == 2:
                target.append((index, 1))
            elif tensor.shape == tensors["input_ids"].shape and not (
                "label" in name and tensor.is_floating_point()
            ):
                source.append((index, tensor.dim() - 1))
        return [tuple(axis) for axis in (source, target) if axis]

    def fill_candidates(self, axis: Axis, model: torch.nn.Module) -> Iterator[Fills]:
        """Values to pad each of the axis's inputs with, likeliest first. None repeats the first row."""
        choices: list[list[float | None]] = []
        for index, dimension in axis:
            name, tensor = self.names[index], self.tensors[index]
            is_label = ("label" in name or "target" in name) and tensor.dtype == torch.int64
            if dimension == 0:
                choices.append([IGNORED_LABEL if is_label else None])
            elif tensor.dtype == torch.bool:
                choices.append([True, False] if "pad" in name else [False, True])
            elif tensor.is_floating_point() or name.endswith(("mask", "type_ids", "position_ids")):
                choices.append([0])
            elif is_label:
                choices.append([IGNORED_LABEL, _pad_token(model)])
            else:
                choices.append(list(dict.fromkeys([_pad_token(model), 0, IGNORED_LABEL])))
        return itertools.islice(itertools.product(*choices), _MOST_TRIALS)


def _pad_token(model: torch.nn.Module) -> int:
    declared = [getattr(getattr(model, "config", None), "pad_token_id", None)]
    declared += [getattr(module, "padding_idx", None) for module in model.modules()]
    return next((token for token in declared if isinstance(token, int)), 0)


def size_of(axis: Axis, tensors: list[torch.Tensor]) -> int:
    index, dimension = axis[0]
    return tensors[index].shape[dimension]


def extend(tensor: torch.Tensor, dimension: int, edge: int, fill: float | None) -> torch.Tensor:
    shape = list(tensor.shape)
    shape[dimension] = edge - shape[dimension]
    filler = tensor.narrow(dimension, 0, 1).expand(shape) if fill is None else tensor.new_full(shape, fill)
    return torch.cat([tensor, filler], dimension)


def pad(tensors: list[torch.Tensor], axis: Axis, edge: int, fills: Fills) -> list[torch.Tensor]:
    padded = list(tensors)
    for (index, dimension), fill in zip(axis, fills, strict=True):
        padded[index] = extend(padded[index], dimension, edge, fill)
    return padded
