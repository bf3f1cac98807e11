"""Ways to show runs: the notebook's dashboard, the terminal, and plain text."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from xla_dash.settings import Settings
from xla_dash.stored import Run

# Starts the target again with other settings; or says, as a sentence, why that cannot be done.
Rerun = Callable[[Settings], Path] | str


class Viewer:
    """Shows nothing, as befits a library call outside a notebook."""

    def show(self, run: Run, rerun: Rerun) -> None:
        """Follow a run."""

    def show_earlier(self, settings: Settings, lessons: Mapping[str, Rerun]) -> None:
        """Show the latest runs of this folder, and offer the lessons."""

    @contextlib.contextmanager
    def attending(self) -> Iterator[Callable[[], None]]:
        """While the caller blocks on the run, it calls what this yields, as often as it likes."""
        yield lambda: None


def default_viewer(interactive: bool = False) -> Viewer:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if getattr(shell, "kernel", None) is not None:
        from xla_dash.views.dashboard import Dashboard

        return Dashboard()
    if interactive:
        from xla_dash.views.terminal import Terminal

        return Terminal()
    return Viewer()
