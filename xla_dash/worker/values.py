"""Holds losses and metrics until they can be read without running a graph."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from xla_dash.record.schema import Values
from xla_dash.worker import xla

# A loop with no step boundary never computes its losses, and we must not hold them for ever.
_MOST_WAITING = 2048
# Every step boundary visits each live tensor, so quick steps cannot wait a whole period for a reading.
_MANY = 32


@dataclass(slots=True)
class Scalar:
    """A number, or a device tensor that will become one."""

    tensor: Any = None
    number: float | None = None
    # Set for the target's own mask, whose nonzero elements are counted if it has not changed since.
    version: int | None = None

    def is_unchanged(self) -> bool:
        return self.version is None or self.version == self.tensor._version


def hold_count(mask: torch.Tensor) -> Scalar | None:
    """Only for a mask that came from the host. Holding a computed one would make it a graph's output."""
    if not xla.on_device(mask) or mask.is_inference() or xla.is_spmd() or xla.pending([mask])[0]:
        return None
    return Scalar(tensor=mask, version=mask._version)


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

    def unread(self) -> list[Scalar]:
        return [scalar for scalar in self.parts + self.divisors if scalar.number is None]

    def value(self) -> float | None:
        totals = []
        for scalars in (self.parts, self.divisors):
            numbers = [scalar.number for scalar in scalars if scalar.number is not None]
            if len(numbers) < len(scalars):
                return None
            totals.append(sum(numbers))
        return self.scale * totals[0] / (totals[1] or 1.0)


class HeldValues:
    """The training thread adds and releases points. Another thread may collect them."""

    def __init__(self) -> None:
        self._waiting: dict[str, deque[Point]] = defaultdict(deque)
        self._released: deque[tuple[str, Point]] = deque()
        self.when_many: Callable[[], None] = lambda: None

    def add(self, name: str, point: Point) -> None:
        queue = self._waiting[name]
        if queue and queue[-1].step == point.step:
            queue.pop()
        if queue or point.unread():
            queue.append(point)
        else:
            self._released.append((name, point))

    def release_computed(self, last_chance: bool = False) -> None:
        for name, queue in self._waiting.items():
            while queue:
                if not any(xla.pending([scalar.tensor for scalar in queue[0].unread()])):
                    self._released.append((name, queue[0]))
                elif len(queue) <= _MOST_WAITING and not last_chance:
                    break
                queue.popleft()
        if len(self._released) >= _MANY:
            self.when_many()

    def collect(self) -> list[Values]:
        """Read the released points in one transfer."""
        points = [self._released.popleft() for _ in range(len(self._released))]
        unread = [scalar for _, point in points for scalar in point.unread() if scalar.is_unchanged()]
        for scalar, value in zip(unread, xla.to_host([scalar.tensor for scalar in unread]), strict=True):
            scalar.number = float((value if scalar.version is None else value.count_nonzero()).item())
        by_name: dict[str, dict[int, Any]] = defaultdict(dict)
        for name, point in points:
            if (number := point.value()) is not None:
                by_name[name][point.step] = number if math.isfinite(number) else str(number)
        return [Values(name, list(values), list(values.values())) for name, values in by_name.items()]
