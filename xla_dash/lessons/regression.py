"""The model and data that several lessons share: a small network learns a made-up function."""

from __future__ import annotations

import itertools

import torch
from torch import nn

FEATURES = 32


def make_model(width: int = 64, layers: int = 1) -> nn.Sequential:
    torch.manual_seed(0)
    sizes = [FEATURES, *[width] * layers]
    hidden = (part for pair in itertools.pairwise(sizes) for part in (nn.Linear(*pair), nn.ReLU()))
    return nn.Sequential(*hidden, nn.Linear(width, 1))


def make_rows(count: int) -> torch.Tensor:
    return torch.randn(count, FEATURES)


def errors(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    """The squared error of each row."""
    wanted = rows[:, :4].sum(1).tanh() + rows[:, 4].abs()
    squared: torch.Tensor = (model(rows).squeeze(1) - wanted).pow(2)
    return squared
