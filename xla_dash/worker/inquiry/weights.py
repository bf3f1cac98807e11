"""Notices what a move to the device broke, or that there was no move."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from xla_dash.record.schema import Clue, Place
from xla_dash.worker import xla
from xla_dash.worker.inquiry.check import Check, weights_of
from xla_dash.worker.recorder import harmless

_Names = list[str]


def _shared_weights(model: torch.nn.Module) -> list[_Names]:
    names: dict[int, _Names] = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        names[id(weight)].append(name)
    return [group for group in names.values() if len(group) > 1]


class Weights(Check):
    def install(self) -> None:
        self._unchecked: weakref.WeakKeyDictionary[Any, Place | None] = weakref.WeakKeyDictionary()
        self._checked: weakref.WeakSet[Any] = weakref.WeakSet()
        self._moves: list[tuple[weakref.ref[torch.nn.Module], list[_Names], Place | None]] = []
        self._model_place: Place | None = None
        self.session.before_training_call.append(self._model_called)
        self.session.before_move.append(self._moving)
        self.session.patcher.update_hook(self._before_update)

        @self.session.patcher.wrap(torch.optim.Optimizer, "__init__")
        def construct(original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            self._constructed(optimizer)

    @harmless
    def _constructed(self, optimizer: torch.optim.Optimizer) -> None:
        self._unchecked[optimizer] = self.here()

    @harmless
    def _model_called(self, model: torch.nn.Module) -> None:
        if not self.probe.updates:
            self._model_place = self.here()

    @harmless
    def _moving(self, model: torch.nn.Module) -> None:
        if shared := _shared_weights(model):
            self._moves.append((weakref.ref(model), shared, self.here()))

    @harmless
    def _before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """By now a framework that ties weights again, or hands the optimizer the moved ones, has done so."""
        if optimizer not in self._checked:
            self._checked.add(optimizer)
            self._check_ties()
            self._check_optimizer(optimizer, self._unchecked.pop(optimizer, None) or self.here())

    def _check_ties(self) -> None:
        for reference, shared, place in self._moves:
            model = reference()
            weights = dict(model.named_parameters(remove_duplicate=False)) if model is not None else {}
            for first, *others in shared:
                split = [
                    name for name in others if name in weights and weights[name] is not weights.get(first)
                ]
                if split and first in weights:
                    self.recorder.write(Clue("untied", self.probe.updates + 1, place, split[0], before=first))
                    break
        self._moves.clear()

    def _check_optimizer(self, optimizer: torch.optim.Optimizer, place: Place | None) -> None:
        model, step = self.session.model(), self.probe.updates + 1
        own = list(model.parameters()) if model is not None else []
        held = [weight for weight in weights_of(optimizer) if weight.requires_grad]
        if not held:
            return
        if not any(map(xla.on_device, [*own, *held])):
            device = held[0].device.type
            self.recorder.write(Clue("off-device", step, self._model_place or place, device))
            return
        known = set(map(id, own))
        stale = [w for w in held if not xla.on_device(w) and w.grad is None and id(w) not in known]
        # A host weight with no gradient may be just unused, unless its twin on the device is never updated.
        updated = set(map(id, held))
        orphans = {w.shape for w in own if w.grad is not None and id(w) not in updated}
        if any(weight.shape in orphans for weight in stale):
            self.recorder.write(Clue("stale-optimizer", step, place, share=len(stale) / len(held)))
