"""The four plots as an SVG, which stays in a saved notebook when the widget is gone."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from html import escape

import numpy as np

from xla_dash.comparison import tabulate
from xla_dash.settings import describe
from xla_dash.units import format_bytes, format_number
from xla_dash.views import text
from xla_dash.views.traces import COLOURS, PANELS, RunTraces, Trace

_WIDTH, _HEIGHT = 440, 170
_LEFT, _TOP, _RIGHT, _BOTTOM = 70, 28, 18, 24
_LEGEND_ROW = 18


def _label(x: float, y: float, words: str, extra: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {extra}>{escape(words)}</text>'


def _panel(key: str, lines: list[tuple[str, Trace]], last_step: float) -> str:
    values = np.concatenate([[0.0], *(trace.y[np.isfinite(trace.y)] for _, trace in lines)])
    low, high = float(values.min()), float(values.max()) or 1.0
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM
    show = format_bytes if key in ("host", "device") else format_number
    parts = [
        _label(_LEFT, 16, PANELS[key], 'font-weight="bold"'),
        f'<path d="M{_LEFT} {_TOP}V{bottom}H{right}" fill="none" stroke="#999"/>',
        _label(_LEFT - 6, _TOP + 4, show(high) if lines else "", 'text-anchor="end"'),
        _label(_LEFT - 6, bottom + 4, format_number(low), 'text-anchor="end"'),
        _label(right, bottom + 16, f"step {last_step:,.0f}", 'text-anchor="end"'),
    ]
    for colour, trace in lines:
        known = np.isfinite(trace.y)
        xs = _LEFT + 3 + trace.steps[known] / last_step * (right - _LEFT - 3)
        ys = bottom - (trace.y[known] - low) / (high - low) * (bottom - _TOP)
        points = [f"{x:.1f} {y:.1f}" for x, y in zip(xs, ys, strict=True)]
        path = (
            "".join(f"M{point}V{bottom}" for point in points) if key == "compiles" else "M" + "L".join(points)
        )
        if points:
            parts.append(
                f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="1.8" opacity="0.85"/>'
            )
    return "".join(parts)


def _draw(runs: Sequence[tuple[str, int, list[Trace]]]) -> str:
    """`runs` are (label, index of its colour, traces)."""
    lines = [(COLOURS[colour], trace) for _, colour, traces in runs for trace in traces]
    last_step = max([1.0, *(float(trace.steps[-1]) for _, trace in lines)])
    height = 2 * _HEIGHT + _LEGEND_ROW * len(runs) + 8
    parts = ['<rect width="100%" height="100%" fill="#fff"/>']
    for index, key in enumerate(PANELS):
        panel = _panel(key, [line for line in lines if line[1].panel == key], last_step)
        parts.append(f'<g transform="translate({index % 2 * _WIDTH} {index // 2 * _HEIGHT})">{panel}</g>')
    for row, (name, colour, _) in enumerate(runs):
        y = 2 * _HEIGHT + _LEGEND_ROW * row + 10
        parts.append(f'<rect x="{_LEFT}" y="{y - 6}" width="16" height="4" fill="{COLOURS[colour]}"/>')
        parts.append(_label(_LEFT + 24, y, "".join(filter(str.isprintable, name))))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{2 * _WIDTH}" height="{height}"'
        f' font-family="sans-serif" font-size="12" fill="#222">{"".join(parts)}</svg>'
    )


def still(shown: Sequence[tuple[RunTraces, int]], key: str) -> dict[str, str]:
    """The picture and a summary, by MIME type. A live view hides them by the class that `key` names."""
    runs = [plotted.run for plotted, _ in shown]
    latest, table = runs[-1], tabulate(runs)
    svg = _draw([(f"{p.run.name} ({describe(p.run.settings)})", colour, p.traces()) for p, colour in shown])
    words = [f"{latest.name}: {' · '.join(text.status(latest, runs[:-1])[0])}", *text.messages(latest)]
    paragraphs = "".join(f'<p style="white-space: pre-wrap">{escape(paragraph)}</p>' for paragraph in words)
    image = base64.b64encode(svg.encode()).decode()
    return {
        "text/html": f'<div class="xd-still-{key} tex2jax_ignore mathjax_ignore">{paragraphs}'
        f'<img alt="Host RAM, device memory, compiles and loss" src="data:image/svg+xml;base64,{image}">'
        f"{table._repr_html_()}</div>",
        "image/svg+xml": svg,
        "text/plain": "\n\n".join([*words, str(table)]),
    }
