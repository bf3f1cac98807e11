"""Turns what a training loop does into steps, losses and compile events, without changing it.

A step is an optimizer update. It ends at the step boundary after the update, because that is where XLA
compiles and runs it; failing that, where the next step begins.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from xla_dash.devices.base import MemoryGauge
from xla_dash.record.schema import REAL_TOKENS, Activity, Compile, Doing, Facts, Steps
from xla_dash.worker import batches, xla
from xla_dash.worker.batches import Batch
from xla_dash.worker.recorder import Recorder, harmless
from xla_dash.worker.values import HeldValues, Point, Scalar, hold, hold_count

MOST_METRICS = 32


class Probe:
    def __init__(self, recorder: Recorder, gauge: MemoryGauge) -> None:
        self.recorder = recorder
        self.counters = xla.Counters()
        self.activity: Activity = "loading"
        self.updates = 0
        self.total_steps: int | None = None
        self.compile_seconds = 0.0
        self.boundaries = 0
        # Each is given the step, the shapes of its graph's batch, and whether it compiled.
        self.after_step: list[Callable[[int, Batch, bool], None]] = []
        self.keeps_values = True
        self._steps = 0
        self._gauge: MemoryGauge | None = gauge
        self.held = HeldValues()
        self._metrics: set[str] = set()
        self._optimizer: Callable[[], torch.optim.Optimizer | None] = lambda: None

        # The step under way.
        self._begun = False
        self._batch = self._graph_batch = Batch()
        self._batch_is_fresh = False
        self._counted: list[Batch] = []
        self._mask: Scalar | None = None
        self._real_tokens: list[Scalar] = []
        self._losses: list[Scalar] = []
        self._compiled = False
        self._last_backward: Callable[[], torch.Tensor | None] = lambda: None
        self._last_read: tuple[Callable[[], torch.Tensor | None], float] = (lambda: None, 0.0)

        # Shared with the recorder's thread.
        self._lock = threading.RLock()
        self._rows: list[tuple[float, list[Batch], int | None]] = []
        self._announced: Activity | None = None

    @harmless
    def model_called(self, args: tuple[Any, ...], kwargs: dict[str, Any], batch: Batch | None = None) -> None:
        self._note_compiles()
        training = torch.is_grad_enabled()
        if training:
            self._end_step()
            self._begun = True
        self.activity = "training" if training else "evaluating"
        # Where a step calls several models, the first one is given the data.
        if not self._batch_is_fresh:
            self._batch = self._graph_batch = batch or batches.describe(args, kwargs)
            self._batch_is_fresh = training
            mask = batches.attention_mask(args, kwargs) if training else None
            self._mask = None if mask is None else hold_count(mask)

    @harmless
    def tokens_counted(self, count: Any) -> None:
        """For a framework that knows how many real tokens its batch has."""
        self._mask = Scalar(number=count) if isinstance(count, int) else None

    @harmless
    def batch_padded(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._graph_batch = batches.describe(args, kwargs)

    @harmless
    def backward_called(self, loss: Any) -> None:
        self._end_step()
        self._begun, self.activity = True, "training"
        if self._batch_is_fresh:
            self._counted.append(self._batch)
            self._real_tokens += [self._mask] if self._mask else []
            self._batch_is_fresh = False
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._losses.append(hold(loss))
            self._last_backward = weakref.ref(loss)
            if self._last_read[0]() is loss:
                self._losses[-1].number = self._last_read[1]

    @harmless
    def value_read(self, tensor: torch.Tensor, value: float) -> None:
        """The target's own `loss.item()`: all that there is to go on in a loop that never syncs."""
        self._last_read = (weakref.ref(tensor), value)
        if self._losses and self._last_backward() is tensor:
            self._losses[-1].number = value

    @harmless
    def optimizer_stepped(self, optimizer: torch.optim.Optimizer) -> None:
        shares_a_backward = self.updates > self._steps or (self.updates and not self._begun)
        if shares_a_backward and optimizer is not self._optimizer():
            return
        self._end_step()
        self._optimizer = weakref.ref(optimizer)
        self.updates += 1
        self._begun, self.activity = True, "training"

    @harmless
    def boundary_passed(self) -> None:
        self.boundaries += 1
        if self.updates == self._steps:
            self._note_compiles()
        else:
            self._end_step()
        self._batch_is_fresh = self._batch_is_fresh and self.activity == "training"

    @harmless
    def log(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            try:
                if value is None:
                    continue
                if name == "total_steps":
                    self.total_steps = int(value)
                    self.recorder.write(Facts(total_steps=self.total_steps))
                else:
                    self.add_point(name, [hold(value)])
            except (TypeError, ValueError, RuntimeError):
                self.recorder.note(
                    f"xla_dash.log ignored `{name}`: it takes numbers and one-element tensors."
                )

    def add_point(
        self, name: str, parts: list[Scalar], divisors: list[Scalar] | None = None, scale: float = 1
    ) -> None:
        if not self.keeps_values:
            return
        if name not in self._metrics and len(self._metrics) >= MOST_METRICS and name != "loss":
            self.recorder.note(f"Only the first {MOST_METRICS} metrics are recorded.")
            return
        self._metrics.add(name)
        self.held.add(
            self.recorder.redact(name[:100]), Point(self._current_step(), parts, divisors or [], scale)
        )

    def _current_step(self) -> int:
        return self._steps + self._begun

    def _end_step(self) -> None:
        if self.updates == self._steps:
            return
        self._note_compiles()
        losses, counted, real_tokens = self._losses, self._counted, self._real_tokens
        with self._lock:
            self._steps, self._begun = self.updates, False
            self._losses, self._counted, self._real_tokens, self._batch_is_fresh = [], [], [], False
            compiled, self._compiled = self._compiled, False
        if losses and "loss" not in self._metrics and self.keeps_values:
            self.held.add("loss", Point(self._steps, losses))
        if real_tokens:
            self.held.add(REAL_TOKENS, Point(self._steps, real_tokens))
        self.held.release_computed()
        row = (self.recorder.now(), counted, self._device_bytes(compiled))
        with self._lock:
            self._rows.append(row)
        if self._steps == 1:
            self.recorder.write(Facts(weight_bytes=_size(self._weights())))
        for listener in self.after_step:
            listener(self._steps, self._graph_batch, compiled)

    def _device_bytes(self, compiled: bool) -> int | None:
        gauge = self._gauge
        if gauge is None or not xla.is_started():
            return None
        try:
            used = gauge.read(self._graph_batch.shapes, compiled, self._resident_bytes)
        except Exception as error:
            self._gauge = None
            self.recorder.write(Facts(device_memory_source=f"unavailable: {str(error)[:200]}"))
            return None
        if self._steps == 1:
            self.recorder.write(Facts(device_limit_bytes=gauge.limit, device_memory_source=gauge.source))
        return used or None

    def _weights(self) -> list[torch.Tensor]:
        optimizer = self._optimizer()
        return [weight for group in optimizer.param_groups for weight in group["params"]] if optimizer else []

    def _resident_bytes(self) -> int:
        optimizer = self._optimizer()
        states = optimizer.state.values() if optimizer else ()
        return _size([*self._weights(), *(value for state in states for value in state.values())])

    def _note_compiles(self, idle: bool = True) -> None:
        if not self.counters.compile_begun():
            return
        with self._lock:
            during = "training" if self._losses or self.updates > self._steps else self.activity
            shapes = {name: list(shape) for name, shape in self._graph_batch.shapes}
            for ended, seconds in self.counters.finished_compiles(idle):
                when = round(self.recorder.now() - (time.time() - ended), 5)
                self._compiled = True
                self.compile_seconds += seconds
                self.recorder.write(Compile(when, max(self._current_step(), 1), seconds, during, shapes))
                self._announced = None

    @harmless
    def count_compiles(self) -> None:
        self._note_compiles()

    @harmless
    def publish(self) -> None:
        """Safe from any thread: it touches no tensor."""
        self._note_compiles(idle=False)
        with self._lock:
            rows, self._rows = self._rows, []
            if rows:
                totals = self.counters.executions(), self.counters.cache_hits()
                times, counted, device_bytes = map(list, zip(*rows, strict=True))
                samples = [sum(batch.samples or 0 for batch in step) or None for step in counted]
                tokens = [sum(batch.tokens or 0 for batch in step) or None for step in counted]
                self.recorder.write(Steps(times, samples, tokens, device_bytes, *totals))
            activity = "compiling" if self.counters.compile_begun() else self.activity
            if activity != self._announced:
                self._announced = activity
                self.recorder.write(Doing(self.recorder.now(), activity))

    @harmless
    def publish_values(self) -> None:
        """Called from a thread of its own, since reading a value waits for the device."""
        self.recorder.write(*self.held.collect())

    @harmless
    def finish(self) -> None:
        self._end_step()
        self._note_compiles()
        self.publish()
        xla.wait_for_device()
        self.held.release_computed(last_chance=True)
        self.publish_values()
        self.recorder.write(Facts(executions=self.counters.executions()))


def _size(values: list[Any]) -> int:
    tensors = (value for value in values if isinstance(value, torch.Tensor) and xla.on_device(value))
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
