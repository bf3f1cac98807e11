"""The two exceptions that users see."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xla_dash.stored import Run


class XlaDashError(Exception):
    """A request that cannot be met. The message names the cause and the next step."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback through our own frames.
        return [f"{type(self).__name__}: {self}"]


class RunFailed(XlaDashError):
    """The target raised or was killed. `run` holds everything recorded until then."""

    def __init__(self, run: Run) -> None:
        super().__init__(f"run {run.name!r} {run.status} after {run.steps} steps\n\n{run.error}")
        self.run = run
