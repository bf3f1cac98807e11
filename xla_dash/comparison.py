"""Runs side by side."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from xla_dash import figures
from xla_dash.settings import describe
from xla_dash.stored import Run, load
from xla_dash.units import format_bytes, format_number, format_seconds

COLUMNS = (
    "Run",
    "Settings",
    "Status",
    "Steps",
    "Time",
    "Compiles",
    "Compile time",
    "Steady samples/s",
    "Global batch",
    "Peak host RAM",
    "Peak device",
    "Last loss",
)


@dataclass(frozen=True, repr=False)
class Comparison:
    """A table with a row for each run. It prints as text, and as HTML in a notebook."""

    rows: list[list[str]]

    def __repr__(self) -> str:
        lines = list(zip(COLUMNS, *self.rows, strict=True))
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def _repr_html_(self) -> str:
        head = "".join(f"<th>{column}</th>" for column in COLUMNS)
        body = "".join(f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>" for row in self.rows)
        return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def _speedup(baseline: Run, run: Run) -> str:
    """Only for finished runs that did the same work."""
    if run is baseline or {baseline.status, run.status} != {"finished"} or baseline.steps != run.steps:
        return ""
    if baseline.record.manifest.target != run.record.manifest.target:
        return ""
    # Without the imports, which only a kernel's first run pays for.
    before, after = (one.record.seconds - one.record.ranks[0].began for one in (baseline, run))
    ratio = before / after
    return (
        f" ({ratio:.1f}× sooner)"
        if ratio >= 1.1
        else f" ({1 / ratio:.1f}× later)"
        if ratio <= 1 / 1.1
        else ""
    )


def tabulate(runs: Sequence[Run]) -> Comparison:
    rows = []
    for run in runs:
        with run.lock:
            measured = figures.measure(run.record)
        rows.append(
            [
                run.name,
                describe(run.settings),
                run.status,
                f"{measured.steps:,}",
                format_seconds(measured.seconds) + _speedup(runs[0], run),
                format_number(measured.compiles),
                format_seconds(measured.compile_seconds),
                format_number(measured.steady_samples_per_second),
                format_number(measured.global_batch_size),
                format_bytes(measured.peak_host_bytes),
                format_bytes(measured.peak_device_bytes),
                format_number(measured.final_loss),
            ]
        )
    return Comparison(rows)


def compare(*runs: Run | str | os.PathLike[str]) -> Comparison:
    """Compare runs, or run folders, with the first of them."""
    return tabulate([run if isinstance(run, Run) else load(run) for run in runs])
