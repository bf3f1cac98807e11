"""Brings a function's or cell's result home, and keeps a model that would vanish with its worker."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import cloudpickle
import torch

from xla_dash.record.schema import RESULT, WEIGHTS
from xla_dash.worker import xla


class TrainedModels:
    """The models of the last two steps. Older ones are let go, as the target lets go of them."""

    def __init__(self) -> None:
        self._last_used: dict[torch.nn.Module, int] = {}
        self._saved: set[torch.nn.Module] = set()
        self._optimized: list[dict[str, Any]] = []

    def saw(self, model: torch.nn.Module, updates: int) -> None:
        self._last_used[model] = updates

    def updated(self, optimizer: torch.optim.Optimizer, updates: int) -> None:
        self._optimized = optimizer.param_groups
        self._last_used = {model: at for model, at in self._last_used.items() if at >= updates - 2}
        self._saved.clear()

    def saved(self, what: object) -> None:
        """`what` was written to disk: a model, its state dict, or a dict that holds either."""
        candidates = [what, *(what.values() if isinstance(what, Mapping) else ())]
        layouts = {model: {name for name, _ in model.named_parameters()} for model in self._last_used}
        for model, names in layouts.items():
            # Keys cannot tell which of two like models was saved, so neither counts as saved.
            is_unique = list(layouts.values()).count(names) == 1
            as_dict = is_unique and any(isinstance(c, Mapping) and c.keys() >= names for c in candidates)
            if as_dict or any(candidate is model for candidate in candidates):
                self._saved.add(model)

    def models(self) -> list[torch.nn.Module]:
        if not self._optimized:
            return []
        found = [model for model in self._last_used if any(p.requires_grad for p in model.parameters())]
        inner = {part for model in found for part in model.modules() if part is not model}
        covered = {id(parameter) for model in found for parameter in model.parameters()}
        loose = [p for group in self._optimized for p in group["params"] if id(p) not in covered]
        return [m for m in found if m not in inner] + ([torch.nn.ParameterList(loose)] if loose else [])

    def was_saved(self, model: torch.nn.Module) -> bool:
        return model in self._saved


class _HostPickler(cloudpickle.Pickler):
    """Pickles device tensors as CPU ones, so that loading a result starts no XLA runtime."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.tensors: set[int] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            self.tensors.add(id(value))
            if isinstance(value, torch.nn.Parameter):
                return torch.nn.Parameter, (value.detach().cpu(), value.requires_grad)
            if xla.on_device(value) or value.grad_fn is not None:
                return value.detach().cpu().__reduce_ex__(2)
        if isinstance(value, torch.device) and value.type == "xla":
            return torch.device, ("cpu",)
        return super().reducer_override(value)


def _write_result(path: Path, value: Any) -> set[int]:
    draft = path.with_suffix(".new")
    try:
        with draft.open("wb") as file:
            pickler = _HostPickler(file)
            pickler.dump(value)
        draft.rename(path)
        return pickler.tensors
    finally:
        draft.unlink(missing_ok=True)


def keep(value: Any, trained: TrainedModels, folder: Path, note: Callable[[str], None]) -> None:
    """Store `value` as the run's result or, if it is None, the trained model."""
    models = trained.models()
    if xla.is_started():
        xla.compute_everything()  # One graph, where each tensor's own read would be one each.
    for model in models:
        # Accelerate's mixed-precision wrapper refuses to be pickled.
        with contextlib.suppress(KeyError):
            del vars(model)["_original_forward"], vars(model)["forward"]

    result = value if value is not None or not models else models[0] if len(models) == 1 else models
    written: set[int] = set()
    if result is not None:
        try:
            written = _write_result(folder / RESULT, result)
        except Exception as error:
            note(f"The result, a {type(result).__name__}, could not be sent back: {error}")

    returned = written if value is not None else set()
    homeless = [
        model
        for model in models
        if not trained.was_saved(model) and not all(id(p) in returned for p in model.parameters())
    ]
    if homeless:
        states = [{name: _on_host(t) for name, t in model.state_dict().items()} for model in homeless]
        torch.save(states[0] if len(states) == 1 else states, folder / WEIGHTS)
        also = " and the model is `run.result`" if written and value is None else ""
        note(f"The model was neither returned nor saved, so its weights are in {folder / WEIGHTS}{also}.")


def _on_host(value: Any) -> Any:
    return value.cpu() if isinstance(value, torch.Tensor) else value
