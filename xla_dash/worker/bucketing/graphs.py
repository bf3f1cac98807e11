"""Removes graphs that have nothing to do with batch shapes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from xla_dash.worker import xla
from xla_dash.worker.patching import patch

if TYPE_CHECKING:
    from xla_dash.worker.session import Session


def is_bucketing(session: Session) -> bool:
    return session.settings.bucketing


def zeros_as_data(like: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Zeros that enter a graph as an input. `zeros_like` would be an operation in it."""
    return torch.zeros(like.shape, dtype=dtype or like.dtype).to(like.device)


@patch("early-adam-state", "torch", ">=2.4", when=is_bucketing)
def create_adam_state_early(session: Session, _: Any) -> None:
    """Adam creates its state inside the first step's graph, so the second step compiles all of it again."""

    def create(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or optimizer.state:
            return
        for group in optimizer.param_groups:
            moments = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
            for parameter in group["params"]:
                if xla.on_device(parameter) and parameter.grad is not None and not group["capturable"]:
                    state = {moment: zeros_as_data(parameter) for moment in moments}
                    optimizer.state[parameter] = {"step": torch.tensor(0.0), **state}

    session.patcher.enter_context(register_optimizer_step_pre_hook(create))


PATCHES = [create_adam_state_early]
