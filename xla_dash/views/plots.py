"""The widget that draws the status line, plots, table and log. Its state is pushed, never asked for."""

from __future__ import annotations

import functools
import gzip
import importlib.util
from pathlib import Path
from typing import Any

import anywidget
import numpy as np
import traitlets

from xla_dash.units import format_bytes
from xla_dash.views.traces import COLOURS, PANELS, RunTraces, Window

_STATIC = Path(__file__).with_name("static")


class _PlotlyBundle(anywidget.AnyWidget):
    """plotly.js from the installed package. All dashboards share it, so it is sent once a kernel."""

    _esm = "export default { render() {} }"
    gzipped = traitlets.Bytes().tag(sync=True)


@functools.cache
def _bundle() -> _PlotlyBundle:
    spec = importlib.util.find_spec("plotly")
    assert spec and spec.origin
    source = Path(spec.origin).with_name("package_data") / "plotly.min.js"
    return _PlotlyBundle(gzipped=gzip.compress(source.read_bytes(), compresslevel=1))


class Plots(anywidget.AnyWidget):
    _esm = (_STATIC / "dashboard.js").read_text(encoding="utf-8")
    _css = (_STATIC / "dashboard.css").read_text(encoding="utf-8")

    bundle = traitlets.Unicode().tag(sync=True)
    key = traitlets.Unicode().tag(sync=True)
    panels = traitlets.Dict(PANELS).tag(sync=True)
    # Runs that have ended are kept apart, so that a refresh does not send them again.
    settled: Any = traitlets.List().tag(sync=True)
    live: Any = traitlets.List().tag(sync=True)
    board: Any = traitlets.Dict().tag(sync=True)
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
        """One run as the front end takes it, with numbers as binary float32."""
        record = plotted.run.record
        facts = record.ranks[0].facts
        traces = plotted.traces(self.ranks_apart, Window(*self.window) if self.window else None)
        return {
            "name": plotted.run.name,
            "started": record.manifest.started,
            "colour": COLOURS[colour],
            "symbol": colour,
            "ranks": len(record.ranks),
            "steps": record.ranks[0].steps,
            "seconds": record.seconds,
            "limits": {"host": record.manifest.host_limit_bytes, "device": facts.device_limit_bytes},
            "captions": {
                "host": f"all processes, limit {format_bytes(record.manifest.host_limit_bytes)}",
                "device": facts.device_memory_source,
                "loss": f"mean of {len(record.ranks)} ranks"
                if len(record.ranks) > 1 and not self.ranks_apart
                else None,
            },
            "traces": [
                {
                    "panel": trace.panel,
                    "rank": trace.rank,
                    "hover": trace.hover,
                    **{
                        name: getattr(trace, name).astype(np.float32).tobytes()
                        for name in ("steps", "time", "y")
                    },
                }
                for trace in traces
            ],
        }
