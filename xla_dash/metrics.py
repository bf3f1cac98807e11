"""`xla_dash.log`, which a training loop may call whether or not it is being watched."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

# One for each replica that is being watched in this process.
sinks: list[Callable[[dict[str, Any]], None]] = []


def log(**values: Any) -> None:
    """Plot numbers or one-element tensors at the current step. Device tensors cause no sync.

    `loss` replaces the loss that xla_dash finds by itself, and `total_steps` gives a plain loop an ETA.
    Outside a run this does nothing.
    """
    for sink in sinks:
        sink(values)
