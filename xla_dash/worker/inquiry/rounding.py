"""Measures how many updates are too small to change a bf16 weight."""

from __future__ import annotations

import os

import torch

from xla_dash.record.schema import Clue, Place
from xla_dash.worker import xla
from xla_dash.worker.inquiry.check import Check, weights_of
from xla_dash.worker.recorder import harmless

_MATRICES = 4
_LARGEST = 2**24
# Others may keep what rounding loses, as Kahan summation does.
_PLAIN_OPTIMIZERS = ("torch.optim", "torch_xla", "transformers", "fairseq")


class Rounding(Check):
    """Reads a few weights before two updates in a row, at steps 4, 8, 16 and so on. That runs no graph."""

    _due = 4

    def install(self) -> None:
        self._before: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._place: Place | None = None
        if os.environ.get("NEURON_RT_STOCHASTIC_ROUNDING_EN") != "1":
            self.session.patcher.update_hook(self._before_update)

    @harmless
    def _before_update(self, optimizer: torch.optim.Optimizer) -> None:
        step = self.probe.updates + 1
        if step < self._due:
            return
        before, self._before = self._before, []
        if not before:
            weights = self._choose(optimizer)
            self._before = list(zip(weights, xla.to_host(weights), strict=True))
            self._due = step + 1 if weights else 2 * step
            self._place = self._place or self.here()
            return
        self._due = 2 * (step - 1)
        weights = [weight for weight, _ in before]
        if not any(xla.pending(weights)):
            pairs = zip(before, xla.to_host(weights), strict=True)
            unchanged = sum(int((old == new).sum()) for (_, old), new in pairs)
            share = unchanged / sum(weight.numel() for weight in weights)
            self.recorder.write(Clue("rounding", step - 1, self._place, share=round(share, 3)))

    def _choose(self, optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
        model = self.session.model()
        is_plain = type(optimizer).__module__.startswith(_PLAIN_OPTIMIZERS)
        if (
            model is None
            or not is_plain
            or xla.is_spmd()
            or not all(g.get("lr") for g in optimizer.param_groups)
        ):
            return []
        all_narrow = os.environ.get("XLA_USE_BF16") == "1" and self.session.settings.bf16 is None
        narrow = [w for w in weights_of(optimizer) if all_narrow or w.dtype == torch.bfloat16]
        if not narrow:
            return []
        # Most rows of an embedding have no gradient, and rightly stay as they are.
        tables = {id(part.weight) for part in model.modules() if isinstance(part, torch.nn.Embedding)}
        matrices = [
            w
            for w in narrow
            if xla.on_device(w)
            and w.grad is not None
            and w.dim() > 1
            and w.numel() <= _LARGEST
            and id(w) not in tables
        ]
        chosen = matrices[:: max(1, len(matrices) // _MATRICES)][:_MATRICES]
        return [] if any(xla.pending(chosen)) else chosen
