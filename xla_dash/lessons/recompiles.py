"""Every batch has the same shape, and XLA compiles at every step all the same."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch_xla

from xla_dash.lessons.regression import errors, make_model, make_rows

STEPS, BATCH = 40, 32


def slice_on_device(data: torch.Tensor, start: int) -> torch.Tensor:
    return data.to("xla")[start : start + BATCH]


def train(get_batch: Callable[[torch.Tensor, int], torch.Tensor] = slice_on_device) -> None:
    model = make_model().to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    data = make_rows(STEPS * BATCH)
    for step in range(STEPS):
        errors(model, get_batch(data, step * BATCH)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()


if __name__ == "__main__":
    train()
