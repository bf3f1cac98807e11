"""bf16 with one meaning everywhere: autocast around each outermost model call, fp32 coming out."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_map_only

from xla_dash.worker.patching import bind, patch

if TYPE_CHECKING:
    from xla_dash.worker.session import Session

_CAST_EVERYTHING = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")


def _is_set(session: Session) -> bool:
    return session.settings.bf16 is not None


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


@patch("bf16-autocast", "torch", when=lambda session: session.settings.bf16 is True)
def autocast_models(session: Session, _: Any) -> None:
    """bf16 is on: models run under autocast, and their outputs return to fp32."""
    inside = False

    @session.patcher.wrap(torch.nn.Module, "__call__")
    def call(original: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal inside
        # Checkpointing replays a forward pass during the backward one, under the autocast state it saved.
        if inside or torch._C._current_graph_task_id() != -1 or next(module.parameters(), None) is None:
            return original(module, *args, **kwargs)
        inside = True
        try:
            with torch.autocast("xla", dtype=torch.bfloat16):
                output = original(module, *args, **kwargs)
        finally:
            inside = False
        return tree_map_only(torch.Tensor, _widen, output)


@patch("bf16-weights", "torch", when=lambda session: session.settings.bf16_weights)
def narrow_weights(session: Session, _: Any) -> None:
    """Weights are cast to bf16 on their way to the device. Buffers, such as rotary tables, stay fp32."""

    def narrow(module: torch.nn.Module) -> None:
        for parameter in module.parameters():
            if parameter.dtype == torch.float32:
                parameter.data = parameter.data.to(torch.bfloat16)

    session.before_move.append(narrow)


@patch("no-autocast", "torch", when=lambda session: session.settings.bf16 is False)
def disable_autocast(session: Session, _: Any) -> None:
    """bf16 is off, so the target's own autocast is switched off."""

    @session.patcher.wrap(torch.autocast, "__enter__")
    def enter(original: Callable[..., Any], context: Any) -> Any:
        enabled = context._enabled
        context._enabled = enabled and context.device != "xla"
        try:
            return original(context)
        finally:
            context._enabled = enabled


@patch("no-bf16-variables", "torch", when=lambda session: _is_set(session) and not session.settings.here)
def hide_bf16_variables(session: Session, _: Any) -> None:
    """XLA_USE_BF16 and XLA_DOWNCAST_BF16 would turn every tensor into bf16, whatever the toggle says."""
    for name in _CAST_EVERYTHING:
        os.unsetenv(name)

    @session.patcher.wrap(os, "putenv")
    def put(original: Callable[[Any, Any], None], name: Any, value: Any) -> None:
        if os.fsdecode(name) not in _CAST_EVERYTHING:
            original(name, value)


@patch(
    "accelerate-precision",
    "accelerate.state",
    when=lambda session: _is_set(session) and not session.settings.here,
)
def override_accelerate(session: Session, state: Any) -> None:
    """The bf16 toggle replaces Accelerate's own setting, which on a TPU means bf16 weights."""

    @session.patcher.wrap(state.AcceleratorState, "__init__")
    def create(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        call = bind(original, args, kwargs)
        call.arguments["mixed_precision"] = "no"
        original(*call.args, **call.kwargs)


PATCHES = [autocast_models, narrow_weights, disable_autocast, hide_bf16_variables, override_accelerate]
