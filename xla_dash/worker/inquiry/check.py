"""What the checks have in common."""

from __future__ import annotations

import sys
from collections.abc import Iterator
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

    def install(self) -> None:
        """Add the hooks."""

    def finish(self) -> None:
        """Record what is still open, after the last step."""

    def here(self) -> Place | None:
        return self.session.places.at(sys._getframe())


def weights_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])
