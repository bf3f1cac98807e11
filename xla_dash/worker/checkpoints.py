"""Keeps trials and reruns away from the user's checkpoints."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from xla_dash.record.schema import CHECKPOINTS
from xla_dash.worker.patching import bind, patch

if TYPE_CHECKING:
    from xla_dash.worker.session import Session


def is_trial(session: Session) -> bool:
    return session.settings.steps is not None


def _stand_in(session: Session, path: str | os.PathLike[str]) -> Path:
    """Where `path` lies inside the run's own checkpoint folder."""
    real = Path(os.path.abspath(path))  # noqa: PTH100, as resolve() would follow links
    # What is saved while precompiling is garbage, so it goes where it will be deleted.
    home = session.job.scratch if session.settings.precompile else session.job.folder
    if real.is_relative_to(home):
        return real
    base = session.job.cwd if real.is_relative_to(session.job.cwd) else real.anchor
    return home / CHECKPOINTS / real.relative_to(base)


def divert(session: Session, path: str | os.PathLike[str]) -> str:
    diverted = _stand_in(session, path)
    diverted.parent.mkdir(parents=True, exist_ok=True)
    if not session.settings.precompile:
        session.note(f"This run's checkpoints go to {session.job.folder / CHECKPOINTS}; yours are untouched.")
    return str(diverted)


def divert_argument(session: Session, owner: object, function: str, argument: str) -> None:
    @session.patcher.wrap(owner, function)
    def save(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = bind(original, args, kwargs)
        if isinstance(call.arguments[argument], str | os.PathLike):
            call.arguments[argument] = divert(session, call.arguments[argument])
        return original(*call.args, **call.kwargs)


@patch("trial-torch-save", "torch", when=is_trial)
def divert_torch_save(session: Session, _: Any) -> None:
    """In a trial, torch.save and xm.save write into the run's folder."""
    divert_argument(session, torch, "save", "f")

    @session.patcher.wrap(torch, "load")
    def load(original: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(f, str | os.PathLike) and _stand_in(session, f).exists():
            f = _stand_in(session, f)
        return original(f, *args, **kwargs)


@patch("trial-save-pretrained", "transformers.modeling_utils", when=is_trial)
def divert_save_pretrained(session: Session, modeling: Any) -> None:
    """In a trial, save_pretrained writes into the run's folder."""
    divert_argument(session, modeling.PreTrainedModel, "save_pretrained", "save_directory")


@patch("trial-accelerate-save", "accelerate.accelerator", when=is_trial)
def divert_accelerate(session: Session, accelerator: Any) -> None:
    """In a trial, Accelerate's save_state and save_model write into the run's folder."""
    divert_argument(session, accelerator.Accelerator, "save_model", "save_directory")

    @session.patcher.wrap(accelerator.Accelerator, "save_state")
    def save(
        original: Callable[..., Any], self: Any, output_dir: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        project = self.project_configuration
        real = project.project_dir
        if project.automatic_checkpoint_naming:
            project.project_dir = divert(session, real)
        try:
            return original(self, output_dir and divert(session, output_dir), *args, **kwargs)
        finally:
            project.project_dir = real


PATCHES = [divert_torch_save, divert_save_pretrained, divert_accelerate]
