"""A live dashboard for PyTorch training on XLA. Start with `%load_ext xla_dash` or `xla_dash.run`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from xla_dash.errors import RunFailed, XlaDashError
from xla_dash.metrics import log

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from xla_dash.api import run, watch
    from xla_dash.comparison import compare
    from xla_dash.stored import Run, load, runs

__version__ = "0.2.0"
__all__ = ["Run", "RunFailed", "XlaDashError", "compare", "load", "log", "run", "runs", "watch"]

# Loaded on first use, so that a training script that only calls `log` imports next to nothing.
_HOMES = {
    "run": "api",
    "watch": "api",
    "compare": "comparison",
    "Run": "stored",
    "load": "stored",
    "runs": "stored",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'xla_dash' has no attribute {name!r}")
    return getattr(importlib.import_module(f"xla_dash.{_HOMES[name]}"), name)


def load_ipython_extension(shell: InteractiveShell) -> None:
    from xla_dash.magic import register

    register(shell)
