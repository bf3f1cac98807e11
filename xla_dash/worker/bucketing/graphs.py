"""Removes graphs that have nothing to do with batch shapes."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm

from xla_dash.worker import xla
from xla_dash.worker.patching import patch

if TYPE_CHECKING:
    from xla_dash.worker.session import Session

_States = dict[torch.Tensor, dict[str, Any]]


def is_bucketing(session: Session) -> bool:
    return session.settings.bucketing


def _zero_states(optimizer: torch.optim.Optimizer) -> _States:
    kind = type(optimizer)
    is_fairseq = (kind.__module__, kind.__name__) == ("fairseq.optim.adam", "Adam")
    states: _States = {}
    if optimizer.state or xla.is_spmd() or not (is_fairseq or kind in (torch.optim.Adam, torch.optim.AdamW)):
        return states
    for group in optimizer.param_groups:
        moments = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group.get("amsgrad") else [])]
        for weight in group["params"]:
            if xla.on_device(weight) and weight.requires_grad and not group.get("capturable"):
                dtype = torch.float32 if is_fairseq else weight.dtype
                # Sent from the host, they are inputs of the graph. `zeros_like` would be part of it.
                zeros = {name: torch.zeros(weight.shape, dtype=dtype).to(weight.device) for name in moments}
                states[weight] = {"step": 0 if is_fairseq else torch.tensor(0.0), **zeros}
    return states


@patch("early-adam-state", "torch", ">=2.4", when=is_bucketing)
def create_adam_state_early(session: Session, _: Any) -> None:
    """Adam creates its state inside the first step's graph, so the second step compiles all of it again."""
    fresh: weakref.WeakKeyDictionary[torch.optim.Optimizer, _States | None] = weakref.WeakKeyDictionary()

    @session.patcher.wrap(torch.optim.Optimizer, "__init__")
    def construct(original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        fresh[optimizer] = None

    # Before the forward pass, since a graph's outputs go in the order in which their tensors were made.
    def prepare(model: torch.nn.Module) -> None:
        for optimizer in [optimizer for optimizer, states in fresh.items() if states is None]:
            fresh[optimizer] = _zero_states(optimizer)

    def adopt(optimizer: torch.optim.Optimizer) -> None:
        states = fresh.pop(optimizer, None)
        if not optimizer.state:
            # Only weights with a gradient get a state, as in Adam itself.
            ready = (states or _zero_states(optimizer)).items()
            optimizer.state.update({weight: state for weight, state in ready if weight.grad is not None})

    session.before_training_call.append(prepare)
    session.patcher.update_hook(adopt)


@patch(
    "lone-rendezvous", "torch", when=lambda session: is_bucketing(session) and not session.job.is_replicated
)
def meet_nobody(session: Session, _: Any) -> None:
    """A rendezvous compiles graphs for each size of payload, even with no other replica to meet."""

    def rendezvous(payload: bytes = b"", ordinals: Any = None, tag: str | None = None) -> list[bytes]:
        torch_xla.sync()
        return [payload]

    session.patcher.set(xm, "xla_rendezvous", rendezvous)


PATCHES = [create_adam_state_early, meet_nobody]
