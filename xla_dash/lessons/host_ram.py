"""Each replica keeps its own copy of the data in host RAM. Run it with --nprocs 4 --memory-limit 2GB."""

from __future__ import annotations

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

from xla_dash.lessons.regression import errors, make_model, make_rows

STEPS, BATCH = 100, 64
# 490 MiB of them.
ROWS = 4_000_000


def train(data: torch.Tensor | None = None) -> None:
    model = make_model().to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    data = make_rows(ROWS) if data is None else data
    xm.rendezvous("loaded")
    for batch in data[: STEPS * BATCH].split(BATCH):
        errors(model, batch[xr.global_ordinal() :: xr.world_size()].to("xla")).mean().backward()
        xm.optimizer_step(optimizer)
        optimizer.zero_grad()
        torch_xla.sync()


if __name__ == "__main__":
    train()
