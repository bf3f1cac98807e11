"""Gathers the evidence that findings need. Cheap checks run at every step; costly ones on suspicion only."""

from __future__ import annotations

from typing import TYPE_CHECKING

from xla_dash.worker.inquiry.boundaries import Boundaries
from xla_dash.worker.inquiry.loading import Loading
from xla_dash.worker.inquiry.rounding import Rounding
from xla_dash.worker.inquiry.suspicion import Suspicion
from xla_dash.worker.inquiry.weights import Weights

if TYPE_CHECKING:
    from xla_dash.worker.session import Session


class Inquiry:
    def __init__(self, session: Session) -> None:
        self.boundaries = Boundaries(session)
        self.loading: Loading = Loading(session)
        self._checks = [
            self.boundaries,
            self.loading,
            Weights(session),
            Rounding(session),
            Suspicion(session),
        ]

    def install(self) -> None:
        for check in self._checks:
            check.install()

    def finish(self) -> None:
        for check in self._checks:
            check.finish()
