"""Times how long the device is idle while the loop waits for its data."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from xla_dash.record.schema import Clue, Place
from xla_dash.worker import xla
from xla_dash.worker.batches import Batch
from xla_dash.worker.inquiry.check import Check
from xla_dash.worker.recorder import harmless

_FEWEST_STEPS = 8
# Below this a step is so quick that any loader is a large share of it.
_LEAST_SECONDS_A_STEP = 0.005
_REPORT_SECONDS = 5


class Loading(Check):
    _waited = 0.0
    _next_report = 0.0
    _place: Place | None = None
    # Wall, compile and device seconds when the first step ended, and the first two when the latest did.
    _first = (0.0, 0.0, 0.0)
    _latest = (0.0, 0.0)
    _told = False

    def install(self) -> None:
        self.time(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__")
        self.session.patcher.when_imported(
            "torch_xla.distributed.parallel_loader",
            lambda module: self.time(module.ParallelLoader, "next_item"),
        )
        self.probe.after_step.append(self._step_ended)

    def time(self, owner: object, method: str) -> None:
        """`method` waits for a batch. Only the training thread's waits count: a prefetcher's overlap."""

        @self.session.patcher.wrap(owner, method)
        def fetch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            batch = original(*args, **kwargs)
            if threading.get_ident() == self.session.thread and self.probe.activity == "training":
                self._fetched(time.perf_counter() - began)
            return batch

    @harmless
    def _fetched(self, seconds: float) -> None:
        if self._first[0]:
            self._waited += seconds
            if seconds > _LEAST_SECONDS_A_STEP and self._place is None:
                self._place = self.here()

    def _step_ended(self, step: int, batch: Batch, compiled: bool) -> None:
        self._latest = (time.perf_counter(), self.probe.compile_seconds)
        if step == 1:
            self._first = (*self._latest, xla.busy_seconds())
        elif step >= _FEWEST_STEPS and self._latest[0] > self._next_report:
            self._next_report = self._latest[0] + _REPORT_SECONDS
            self.finish()

    @harmless
    def finish(self) -> None:
        steps = self.probe.updates
        if steps < _FEWEST_STEPS or not (self._told or self._waited > _LEAST_SECONDS_A_STEP * steps):
            return
        wall, compiling, busy = (
            now - then for now, then in zip((*self._latest, xla.busy_seconds()), self._first, strict=True)
        )
        # A wait that the device spends on the step before costs nothing.
        lost = max(0.0, min(self._waited, wall - compiling - busy))
        self._told = True
        share = round(min(1, lost / (wall - compiling)), 3)
        self.recorder.write(Clue("loader", steps, self._place, seconds=round(lost, 3), share=share))
