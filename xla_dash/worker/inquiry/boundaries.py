"""Notices a graph that nothing ends, and notes where the loss is."""

from __future__ import annotations

import sys

import torch

from xla_dash import places
from xla_dash.record.schema import Clue, Place
from xla_dash.worker import xla
from xla_dash.worker.inquiry.check import Check, weights_of
from xla_dash.worker.recorder import harmless

# Two passes in one graph are ordinary: a GAN has them.
_TOO_MANY = 3


class Boundaries(Check):
    _backward_place: Place | None = None
    _knows_loss = False
    # Counts since the boundary, or the boundary and update, that they are paired with.
    _updates = (-1, 0)
    _backwards = ((-1, -1), 0)

    def install(self) -> None:
        self._told: set[str] = set()
        self.session.patcher.update_hook(self._before_update)

    @harmless
    def backward_called(self) -> None:
        if not self._knows_loss:
            self._knows_loss = True
            self.recorder.write(Clue("loss", 1, self.here()))
        since = (self.probe.boundaries, self.probe.updates)
        count = self._backwards[1] + 1 if self._backwards[0] == since else 1
        self._backwards = (since, count)
        if count < _TOO_MANY - 1 or "backward" in self._told or (model := self.session.model()) is None:
            return
        earlier, self._backward_place = self._backward_place, self.here()
        gradient = next((weight.grad for weight in model.parameters() if weight.grad is not None), None)
        if count >= _TOO_MANY and earlier == self._backward_place and _is_pending(gradient):
            self._told.add("backward")
            files = (file for file, _ in places.outwards(sys._getframe()))
            loop = "Trainer" if any(file.endswith("transformers/trainer.py") for file in files) else ""
            self.recorder.write(Clue("unbounded-micro-batches", self.probe.updates + 1, earlier, loop))

    @harmless
    def _before_update(self, optimizer: torch.optim.Optimizer) -> None:
        boundaries, first_update = self._updates
        if boundaries != self.probe.boundaries:
            self._updates = (self.probe.boundaries, self.probe.updates)
            return
        if self.probe.updates - first_update < _TOO_MANY - 1 or "update" in self._told:
            return
        if _is_pending(next((w for w in weights_of(optimizer) if w.grad is not None), None)):
            self._told.add("update")
            self.recorder.write(Clue("unbounded-steps", self.probe.updates + 1, self.here()))


def _is_pending(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and xla.on_device(tensor) and xla.pending([tensor])[0]
