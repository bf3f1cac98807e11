"""The widget that draws the status line, plots, table and log. Its state is pushed, never asked for."""

from __future__ import annotations

import functools
from typing import Any

import anywidget
import traitlets

from xla_dash.views import board
from xla_dash.views.traces import PANELS, RunTraces, Window


class _PlotlyBundle(anywidget.AnyWidget):
    """plotly.js from the installed package. All dashboards share it, so it is sent once a kernel."""

    _esm = "export default { render() {} }"
    gzipped = traitlets.Bytes().tag(sync=True)


@functools.cache
def _bundle() -> _PlotlyBundle:
    return _PlotlyBundle(gzipped=board.packed_plotly())


class Plots(anywidget.AnyWidget):
    _esm = board.script()
    _css = board.style()

    bundle = traitlets.Unicode().tag(sync=True)
    key = traitlets.Unicode().tag(sync=True)
    panels = traitlets.Dict(PANELS).tag(sync=True)
    # Runs that have ended are kept apart, so that a refresh does not send them again.
    settled: Any = traitlets.List().tag(sync=True)
    live: Any = traitlets.List().tag(sync=True)
    words: Any = traitlets.Dict().tag(sync=True)
    output = traitlets.Unicode().tag(sync=True)

    # Set by the front end.
    axis = traitlets.Unicode("steps").tag(sync=True)
    ranks_apart = traitlets.Bool(False).tag(sync=True)
    window: Any = traitlets.List().tag(sync=True)

    def __init__(self) -> None:
        if _bundle().comm is None:  # Closed by Widget.close_all().
            _bundle.cache_clear()
        super().__init__(bundle=_bundle().model_id)
        self.key = self.model_id

    def frame(self, plotted: RunTraces, colour: int) -> dict[str, Any]:
        return board.frame(plotted, colour, self.ranks_apart, Window(*self.window) if self.window else None)
