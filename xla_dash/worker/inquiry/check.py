"""What the checks have in common."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch

from xla_dash.record.schema import Place

if TYPE_CHECKING:
    from xla_dash.worker.session import Session


class Check:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.recorder = session.recorder
        self.probe = session.probe
        # The model that was last called for training, once `follow_model` has been called.
        self.model: Callable[[], torch.nn.Module | None] = lambda: None

    def install(self) -> None:
        """Add the hooks."""

    def finish(self) -> None:
        """Record what is still open, after the last step."""

    def here(self) -> Place | None:
        return self.session.places.at(sys._getframe())

    def follow_model(self) -> None:
        self.session.before_training_call.append(lambda model: setattr(self, "model", weakref.ref(model)))


def weights_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])
