"""Everything that xla_dash does to one training process, installed together and removed together."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from xla_dash import metrics
from xla_dash.frameworks import ADAPTERS, PATCHES
from xla_dash.launch.job import Job, Shipped
from xla_dash.record.schema import Activity, Event, Patched
from xla_dash.settings import Settings
from xla_dash.worker.batches import Batch
from xla_dash.worker.bucketing.bucketer import Bucketer
from xla_dash.worker.inquiry import Inquiry
from xla_dash.worker.patching import Patch, Patcher
from xla_dash.worker.probe import Probe
from xla_dash.worker.recorder import Recorder
from xla_dash.worker.results import TrainedModels
from xla_dash.worker.stalls import StallWatch
from xla_dash.worker.stopping import Stopper


class Session:
    def __init__(self, job: Job, rank: int = 0) -> None:
        self.job: Job = job
        self.settings: Settings = job.settings
        self.rank = rank
        self.recorder = Recorder(job, rank)
        self.note = self.recorder.note
        self._gauge = job.device.memory_gauge()
        self.probe = Probe(self.recorder, self._gauge)
        self.stopper = Stopper(job.folder, job.settings.steps, self.probe)
        self.patcher = Patcher()
        self.places = job.places()
        self.bucketer = Bucketer(self) if job.settings.bucketing else None
        self.probe.keeps_values = not job.settings.precompile  # Its graphs return zeros.
        keeps_result = isinstance(job.code, Shipped) and rank == 0 and not job.settings.precompile
        self.trained = TrainedModels() if keeps_result else None
        # The one that was last called for training.
        self.model: Callable[[], torch.nn.Module | None] = lambda: None
        self.before_training_call: list[Callable[[torch.nn.Module], None]] = []
        self.before_move: list[Callable[[torch.nn.Module], None]] = []
        # True within a model call or a backward pass, whose inner calls are not ours to watch.
        self.inside = False
        # True while bucketing tries the model out on the host.
        self.rehearsing = False
        self._pid = os.getpid()
        # The one that trains.
        self.thread = threading.get_ident()
        self.inquiry: Inquiry = Inquiry(self)

    def install(self) -> None:
        self.patcher.claim_thread()
        if not self.settings.here:
            self._gauge.prepare(self.job.scratch)
            self.stopper.allow_interrupts()
        metrics.sinks.append(self._log)
        self.patcher.callback(metrics.sinks.remove, self._log)
        if self.bucketer:
            self.bucketer.follow_loaders()
        skipped = os.environ.get("XLA_DASH_SKIP_PATCHES", "").split(",")
        for patch in PATCHES:
            if patch.name not in skipped and patch.wanted(self):
                schedule = self.patcher.before_import if patch.before_import else self.patcher.when_imported
                schedule(patch.module, functools.partial(self._apply, patch))
        # After the patches, so that the probe sees each call as the target made it.
        for module, adapter in ADAPTERS:
            self.patcher.when_imported(module, functools.partial(self._attach, adapter))
        self.inquiry.install()
        self.probe.publish()
        self.recorder.every_period(self.probe.publish, self.stopper.poll)
        self.probe.held.when_many = self.recorder.every_period(self.probe.publish_values).hurry
        if self.job.is_replicated:
            self.recorder.every_period(StallWatch(self).poll)

    def uninstall(self) -> None:
        self.stopper.forbid_interrupts()
        self.recorder.stop_beating()
        self.patcher.close()
        self.probe.finish()
        self.inquiry.finish()

    def close(self, *last: Event) -> None:
        self.recorder.close(*last)

    def _apply(self, patch: Patch, module: Any) -> None:
        if not patch.fits_installed_version():
            return
        try:
            patch.apply(self, module)
        except AttributeError as error:
            self.note(f"The patch `{patch.name}` does not fit this version of {patch.module}: {error}")
        else:
            self.recorder.write(Patched(patch.name, patch.reason))

    def _attach(self, adapter: Callable[[Session, Any], None], module: Any) -> None:
        try:
            adapter(self, module)
        except AttributeError as error:
            self.note(f"This version of {module.__name__} can only be watched in part: {error}")

    @property
    def is_caller(self) -> bool:
        """False in a data loader's worker, which inherits our hooks, and in another replica's thread."""
        return os.getpid() == self._pid and self.patcher.serves_this_thread()

    def _log(self, values: dict[str, Any]) -> None:
        if self.is_caller and not self.rehearsing:
            self.probe.log(values)

    @contextlib.contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        before, self.probe.activity = self.probe.activity, activity
        self.probe.publish()  # At once: memory may run out before the next period.
        try:
            yield
        finally:
            self.probe.count_compiles()
            self.probe.activity = before
            self.probe.publish()

    def call_model(
        self,
        function: Callable[..., Any],
        model: torch.nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        batch: Batch | None = None,
    ) -> Any:
        """Run `function`, an outermost use of `model`. An adapter that gives `batch` pads it itself."""
        training = torch.is_grad_enabled()
        self.stopper.check(training)
        self.probe.model_called(args, kwargs, batch)
        if training:
            self.model = weakref.ref(model)
            for callback in self.before_training_call:
                callback(model)
            if self.trained:
                self.trained.saw(model, self.probe.updates)
        self.inside = True
        try:
            if self.bucketer and batch is None:
                return self.bucketer.call(function, model, args, kwargs)
            return function(*args, **kwargs)
        finally:
            self.inside = False
