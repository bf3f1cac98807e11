"""Any PyTorch loop: it calls a model, calls backward, and steps an optimizer."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from xla_dash.worker import xla
from xla_dash.worker.patching import patch

if TYPE_CHECKING:
    from xla_dash.worker.session import Session


def _watch_model_calls(session: Session, _: Any) -> None:
    original = torch.nn.Module.__call__
    # By id, since a module may define equality. Searching one for a weight is slow.
    models: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()

    def is_model(module: torch.nn.Module) -> bool:
        """Losses and transforms are modules too, but have no weights."""
        if id(module) not in models:
            if next(module.parameters(), None) is None:
                return False
            models[id(module)] = module
        return True

    is_stock = original is torch.nn.Module._wrapped_call_impl

    # Every layer of every step passes through here, so it takes the place of torch's own outer call.
    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if session.inside and is_stock and module._compiled_call_impl is None:
            return module._call_impl(*args, **kwargs)
        if session.inside or not is_model(module) or not session.is_caller:
            return original(module, *args, **kwargs)
        return session.call_model(original.__get__(module), module, args, kwargs)

    session.patcher.set(torch.nn.Module, "__call__", call)


def _watch_steps(session: Session, _: Any) -> None:
    probe, stopper, patcher = session.probe, session.stopper, session.patcher
    evaluations = 0

    @patcher.wrap(torch.autograd, "backward")
    def backward(original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal evaluations
        if session.inside:
            return original(tensors, *args, **kwargs)
        stopper.check(training=True)
        # L-BFGS evaluates its closure many times in one update; the first is the step's loss.
        evaluations = evaluations + 1 if stopper.updating else 0
        if evaluations <= 1:
            probe.backward_called(
                tensors[0] if isinstance(tensors, list | tuple) and len(tensors) == 1 else tensors
            )
            session.inquiry.boundaries.backward_called()
        session.inside = True
        try:
            return original(tensors, *args, **kwargs)
        finally:
            session.inside = False

    def before_update(*_: Any) -> None:
        nonlocal evaluations
        stopper.updating, evaluations = True, 0

    def after_update(optimizer: torch.optim.Optimizer) -> None:
        stopper.updating = False
        probe.optimizer_stepped(optimizer)
        if session.trained:
            session.trained.updated(optimizer, probe.updates)

    def read(original: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> Any:
        value = original(tensor)
        if tensor.requires_grad:
            probe.value_read(tensor, value)
        return value

    patcher.update_hook(before_update)
    patcher.update_hook(after_update, after=True)
    patcher.wrap(torch.Tensor, "item")(read)
    patcher.wrap(torch.Tensor, "__float__")(read)
    xla.after_step_boundary(patcher, probe.boundary_passed)
    probe.counters.survive_clearing(patcher, before=probe.count_compiles)


def watch_saving(session: Session, owner: object, function: str) -> None:
    """Stop lets a save finish. The function's first argument is what is being saved."""

    @session.patcher.wrap(owner, function)
    def save(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not session.is_caller:
            return original(*args, **kwargs)
        with session.doing("saving"):
            result = original(*args, **kwargs)
        if session.trained and args:
            session.trained.saved(args[0])
        return result


@patch("unfused-optimizer", "torch", ">=2.4")
def unfuse_optimizers(session: Session, _: Any) -> None:
    """Fused optimizers, the Trainer's default among them, reject XLA weights. XLA fuses the plain ones."""

    def unfuse(optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            if group.get("fused") and any(xla.on_device(parameter) for parameter in group["params"]):
                group["fused"] = None

    session.patcher.update_hook(unfuse)


ADAPTERS: list[tuple[str, Callable[[Session, Any], None]]] = [
    ("torch", _watch_model_calls),
    ("torch", _watch_steps),
    ("torch", lambda session, module: watch_saving(session, module, "save")),
]
PATCHES = [unfuse_optimizers]
