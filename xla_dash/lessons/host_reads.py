"""Two innocent lines make the host and the device wait for each other at every step."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch_xla

from xla_dash.lessons.regression import errors, make_model, make_rows

STEPS, BATCH = 400, 64


def prepare_on_device(rows: torch.Tensor) -> torch.Tensor:
    rows = rows.to("xla")
    return rows - rows.median()


def average_unless_empty(total: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    return total / (count or 1)


def train(
    prepare: Callable[[torch.Tensor], torch.Tensor] = prepare_on_device,
    average: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = average_unless_empty,
) -> None:
    model = make_model(layers=4).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(STEPS):
        each = errors(model, prepare(make_rows(BATCH)))
        plausible = each < 25  # Outliers are left out.
        average((each * plausible).sum(), plausible.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()


if __name__ == "__main__":
    train()
