"""Holds losses and metrics until they can be read without running a graph."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

import torch

from xla_dash.record.schema import Values
from xla_dash.worker import xla

# A loop with no step boundary never computes its losses, and we must not hold them for ever.
_MOST_WAITING = 2048


@dataclass(slots=True)
class Scalar:
    """A number, or a device tensor that will become one."""

    tensor: torch.Tensor | None = None
    number: float | None = None


def hold(value: Any) -> Scalar:
    if isinstance(value, torch.Tensor) and xla.on_device(value):
        if value.numel() != 1:
            raise ValueError(f"it has {value.numel()} elements")
        # A clone adds no operation to the graph, and later in-place changes do not reach it.
        with torch.no_grad():
            return Scalar(tensor=value.clone())
    if isinstance(value, str):
        raise TypeError("it is text")
    return Scalar(number=float(value.detach() if isinstance(value, torch.Tensor) else value))


@dataclass(slots=True)
class Point:
    """sum(parts) / sum(divisors), worked out on the host: on the device it would be another graph."""

    step: int
    parts: list[Scalar]
    divisors: list[Scalar] = field(default_factory=list)
    scale: float = 1.0

    def value(self) -> float | None:
        totals = []
        for scalars in (self.parts, self.divisors):
            numbers = [scalar.number for scalar in scalars if scalar.number is not None]
            if len(numbers) < len(scalars):
                return None
            totals.append(sum(numbers))
        return self.scale * totals[0] / (totals[1] or 1.0)


class HeldValues:
    def __init__(self) -> None:
        self._waiting: dict[str, deque[Point]] = defaultdict(deque)

    def add(self, name: str, point: Point) -> None:
        queue = self._waiting[name]
        if queue and queue[-1].step == point.step:
            queue[-1] = point
        else:
            queue.append(point)

    def collect(self, before_step: float) -> list[Values]:
        """Read what is ready in one transfer. An infinite `before_step` gives up on the rest."""
        due = [point for queue in self._waiting.values() for point in queue if point.step < before_step]
        self._read([scalar for point in due for scalar in point.parts + point.divisors])
        events = []
        for name, queue in self._waiting.items():
            steps: list[int] = []
            values: list[Any] = []
            while queue and queue[0].step < before_step:
                value = queue[0].value()
                if value is not None:
                    steps.append(queue[0].step)
                    values.append(value if math.isfinite(value) else str(value))
                elif len(queue) <= _MOST_WAITING and before_step < math.inf:
                    break
                queue.popleft()
            if steps:
                events.append(Values(name, steps, values))
        return events

    @staticmethod
    def _read(scalars: list[Scalar]) -> None:
        held = [(s, s.tensor) for s in scalars if s.tensor is not None and s.number is None]
        waiting = xla.pending([tensor for _, tensor in held])
        ready = [pair for pair, waits in zip(held, waiting, strict=True) if not waits]
        for (scalar, _), value in zip(ready, xla.to_host([tensor for _, tensor in ready]), strict=True):
            scalar.number = float(value.item())
