"""A learning rate as small as fine-tuning's. Run it as it is, with --bf16, and with --bf16-weights."""

from __future__ import annotations

import torch
import torch_xla

from xla_dash.lessons.regression import errors, make_model, make_rows

STEPS, BATCH = 200, 256


def train(rate: float = 3e-5) -> None:
    model = make_model(width=384, layers=3).to("xla")
    optimizer = torch.optim.Adam(model.parameters(), lr=rate)
    for _ in range(STEPS):
        errors(model, make_rows(BATCH).to("xla")).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()


if __name__ == "__main__":
    train()
