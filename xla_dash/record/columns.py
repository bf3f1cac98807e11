"""Growing arrays, so that a long run costs a few bytes a step and nothing is copied to read it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class Column:
    """Floats that only grow at the end. None is stored as NaN."""

    def __init__(self) -> None:
        self._store = np.empty(64)
        self._size = 0
        self._peak = -np.inf
        self._non_finite: int | None = None
        self._scanned = 0

    def __len__(self) -> int:
        return self._size

    def extend(self, values: Sequence[Any] | Floats) -> None:
        end = self._size + len(values)
        if end > len(self._store):
            store = np.empty(2 * end)
            store[: self._size] = self.array
            self._store = store
        self._store[self._size : end] = values
        self._size = end

    @property
    def array(self) -> Floats:
        return self._store[: self._size]

    @property
    def peak(self) -> float | None:
        self._scan()
        return None if self._peak == -np.inf else float(self._peak)

    @property
    def first_non_finite(self) -> int | None:
        self._scan()
        return self._non_finite

    def _scan(self) -> None:
        """Looks at each value once, so that a refresh costs the same however long the run is."""
        new = self.array[self._scanned :]
        self._peak = np.fmax.reduce(new, initial=self._peak)
        if self._non_finite is None and not (finite := np.isfinite(new)).all():
            self._non_finite = self._scanned + int(finite.argmin())
        self._scanned += len(new)


class Series:
    """Points in the order of `x`, which is a step or a time."""

    def __init__(self) -> None:
        self.x = Column()
        self.y = Column()

    def __len__(self) -> int:
        return len(self.y)

    def extend(self, x: Sequence[Any] | Floats, y: Sequence[Any] | Floats) -> None:
        self.x.extend(x)
        self.y.extend(y)
