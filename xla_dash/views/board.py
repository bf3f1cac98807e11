"""What the front end draws, as plain data. The dashboard and the HTML report both send this."""

from __future__ import annotations

import gzip
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xla_dash.comparison import COLUMNS, contrast, row
from xla_dash.settings import as_options
from xla_dash.stored import Run
from xla_dash.units import format_bytes
from xla_dash.views import text
from xla_dash.views.traces import COLOURS, RunTraces, Window

STATIC = Path(__file__).with_name("static")
_PANEL_BY_WORD = {
    "ram": "host",
    "host-oom": "host",
    "device": "device",
    "loss": "loss",
    "weights": "loss",
    "optimizer": "loss",
}


def script() -> str:
    """One module, since a widget's front end cannot import files."""
    return "\n".join(
        (STATIC / f"{name}.js").read_text(encoding="utf-8") for name in ("figure", "words", "dashboard")
    )


def style() -> str:
    return (STATIC / "dashboard.css").read_text(encoding="utf-8")


def packed_plotly() -> bytes:
    """plotly.js from the installed package, gzipped."""
    spec = importlib.util.find_spec("plotly")
    assert spec and spec.origin
    source = Path(spec.origin).with_name("package_data") / "plotly.min.js"
    return gzip.compress(source.read_bytes(), compresslevel=1)


def frame(
    plotted: RunTraces, colour: int, ranks_apart: bool = False, window: Window | None = None
) -> dict[str, Any]:
    """One run's lines, with numbers as binary float32."""
    record = plotted.run.record
    facts, ranks = record.ranks[0].facts, len(record.ranks)
    hosts = "the fullest host" if len(record.parts) > 1 else "all processes"
    traces = plotted.traces(ranks_apart, window)
    spread = f"mean of {ranks} ranks" if ranks > 1 and not ranks_apart else None
    if any(trace.band for trace in traces):
        odd = [f"rank {trace.rank}" for trace in traces if trace.panel == "loss" and not trace.band]
        spread = f"{ranks} ranks, lowest to highest" + (f"; apart: {', '.join(odd)}" if odd else "")
    return {
        "name": plotted.run.name,
        "started": record.manifest.started,
        "colour": COLOURS[colour],
        "symbol": colour,
        "ranks": ranks,
        "steps": record.ranks[0].steps,
        "seconds": record.seconds,
        "limits": {"host": record.manifest.host_limit_bytes, "device": facts.device_limit_bytes},
        "captions": {
            "host": f"{hosts}, limit {format_bytes(record.manifest.host_limit_bytes)}",
            "device": facts.device_memory_source,
            "loss": spread,
        },
        "traces": [
            {
                "panel": trace.panel,
                "rank": trace.rank,
                "band": trace.band,
                "hover": trace.hover,
                **{
                    name: getattr(trace, name).astype(np.float32).tobytes() for name in ("steps", "time", "y")
                },
            }
            for trace in traces
        ],
    }


def _findings(run: Run) -> list[dict[str, Any]]:
    ends = run.record.ranks[0].time.array
    return [
        {
            "code": finding.code,
            "message": finding.message,
            "fix": finding.fix,
            "where": finding.where,
            "source": finding.source,
            "options": as_options(finding.toggles),
            "panel": next(
                (panel for word, panel in _PANEL_BY_WORD.items() if word in finding.code), "compiles"
            ),
            "steps": finding.step,
            "time": float(ends[min(finding.step, len(ends)) - 1]) if finding.step and len(ends) else None,
        }
        for finding in run.findings
    ]


def words(runs: Sequence[Run], colours: Sequence[int], compared: Sequence[Run]) -> dict[str, Any]:
    """Everything but the lines. The status and the findings are those of the last run."""
    latest = runs[-1]
    parts, progress = text.status(latest, runs[:-1])
    plan = latest.record.ranks[0].plan
    return {
        "name": latest.name,
        "state": latest.status,
        "status": parts,
        "progress": progress,
        "error": latest.error,
        "columns": COLUMNS,
        "rows": list(map(row, runs)),
        "contrasts": [str(contrast(compared[0], run)) for run in compared[1:]],
        "colours": [COLOURS[colour] for colour in colours],
        "findings": _findings(latest),
        "notes": latest.notes,
        "plan": plan
        and {
            "text": text.describe_plan(plan),
            "lengths": plan.lengths,
            "edges": sorted({bucket[1] for bucket in plan.buckets}),
        },
        "ram": text.ram_breakdown(latest),
        "patches": latest.record.ranks[0].patches.copy(),
    }
