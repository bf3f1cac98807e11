"""Removes graphs that have nothing to do with batch shapes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch.optim.optimizer import register_optimizer_step_pre_hook

from xla_dash.worker import xla
from xla_dash.worker.patching import patch

if TYPE_CHECKING:
    from xla_dash.worker.session import Session


def is_bucketing(session: Session) -> bool:
    return session.settings.bucketing


@patch("early-adam-state", "torch", ">=2.4", when=is_bucketing)
def create_adam_state_early(session: Session, _: Any) -> None:
    """Adam creates its state inside the first step's graph, so the second step compiles all of it again."""

    def create(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        kind = type(optimizer)
        is_fairseq = (kind.__module__, kind.__name__) == ("fairseq.optim.adam", "Adam")
        if optimizer.state or not (is_fairseq or kind in (torch.optim.Adam, torch.optim.AdamW)):
            return
        for group in optimizer.param_groups:
            moments = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group.get("amsgrad") else [])]
            for weight in group["params"]:
                if xla.on_device(weight) and weight.grad is not None and not group.get("capturable"):
                    dtype = torch.float32 if is_fairseq else weight.dtype
                    # Sent from the host, they are inputs of the graph. `zeros_like` would be part of it.
                    state = {
                        name: torch.zeros(weight.shape, dtype=dtype).to(weight.device) for name in moments
                    }
                    optimizer.state[weight] = {"step": 0 if is_fairseq else torch.tensor(0.0), **state}

    session.patcher.enter_context(register_optimizer_step_pre_hook(create))


@patch("lone-rendezvous", "torch", when=lambda session: is_bucketing(session) and session.job.nprocs == 1)
def meet_nobody(session: Session, _: Any) -> None:
    """A rendezvous compiles graphs for each size of payload, even with no other replica to meet."""

    def rendezvous(payload: bytes = b"", ordinals: Any = None, tag: str | None = None) -> list[bytes]:
        torch_xla.sync()
        return [payload]

    session.patcher.set(xm, "xla_rendezvous", rendezvous)


PATCHES = [create_adam_state_early, meet_nobody]
