"""Two versions of an activation give the same loss. One of them is slower."""

from __future__ import annotations

import argparse
from collections.abc import Callable

import torch
import torch_xla
from torch import nn

from xla_dash.lessons.regression import errors, make_model, make_rows

STEPS, BATCH = 400, 64


def version_1(x: torch.Tensor) -> torch.Tensor:
    return x.relu()


def version_2(x: torch.Tensor) -> torch.Tensor:
    """A rewrite that also guards against infinities. XLA fuses it, but Python must trace each operation."""
    return ((x + x.abs()) / 2).clamp(max=1e30)


class _Activation(nn.Module):
    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.forward = function


def train(activation: Callable[[torch.Tensor], torch.Tensor]) -> None:
    parts = (_Activation(activation) if isinstance(part, nn.ReLU) else part for part in make_model(layers=6))
    model = nn.Sequential(*parts).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(STEPS):
        errors(model, make_rows(BATCH).to("xla")).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--version", type=int, choices=[1, 2], default=1)
    train(version_1 if parser.parse_args().version == 1 else version_2)
