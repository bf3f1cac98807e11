"""Runs side by side, each against the first."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import msgspec
import numpy as np

from xla_dash import figures, throughput
from xla_dash.record.reader import Record
from xla_dash.settings import describe
from xla_dash.stored import Run, load
from xla_dash.throughput import Ratio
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
    "Steady tokens/s",
    "Global batch",
    "Peak host RAM",
    "Peak device",
    "Last loss",
)
_NOT_SETTINGS = ("name", "out", "background")
_MOST_DIFFERENCES = 12


@dataclass(frozen=True)
class Contrast:
    """One run against the baseline. A ratio is of times, so above 1 is slower; None where there is none."""

    name: str
    baseline: str
    steady: Ratio | None
    overall: Ratio | None
    extra_compiles: int
    # The largest gap between the two losses, and its step.
    loss_gap: tuple[float, int] | None
    differences: list[str]

    def slowdown(self) -> float | None:
        """The clear slowdown as a share, 0 if there is none, or None if the runs cannot tell."""
        # Total time is too noisy to judge by, unless more compiles explain it.
        ratios = [r for r in (self.steady, self.overall if self.extra_compiles > 0 else None) if r]
        return max((max(0, ratio.value - 1) * ratio.is_clear for ratio in ratios), default=None)

    def __str__(self) -> str:
        steady = self.steady.describe("faster", "slower") if self.steady else "too few steps to tell"
        sentences = [f"After imports: {self.overall.describe('sooner', 'later')}."] if self.overall else []
        sentences.append(f"Between compiles: {steady}.")
        if self.loss_gap:
            gap, step = self.loss_gap
            sentences.append(f"Largest loss gap: {gap:.2g}, at step {step:,}." if gap else "The same losses.")
        shown = self.differences[:_MOST_DIFFERENCES]
        more = (
            f"; and {len(self.differences) - len(shown)} more" if len(self.differences) > len(shown) else ""
        )
        sentences.append(f"Differs in {'; '.join(shown)}{more}." if shown else "Nothing recorded differs.")
        return f"{self.name} against {self.baseline}. {' '.join(sentences)}"


@dataclass(frozen=True, repr=False)
class Comparison:
    """A row for each run, and a contrast for each but the first. It prints as text, or as HTML."""

    rows: list[list[str]]
    contrasts: list[Contrast]
    runs: Sequence[Run]

    def export(self, file: str | os.PathLike[str]) -> None:
        """Write a report (.html), the steps (.csv) or a summary (.md)."""
        from xla_dash.views import exports

        exports.write(self.runs, file)

    def __repr__(self) -> str:
        lines = list(zip(COLUMNS, *self.rows, strict=True))
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        return "\n\n".join([table, *map(str, self.contrasts)])

    def _repr_html_(self) -> str:
        head = "".join(f"<th>{column}</th>" for column in COLUMNS)
        body = "".join(f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>" for row in self.rows)
        words = "".join(f"<p>{escape(str(contrast))}</p>" for contrast in self.contrasts)
        table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}{words}</div>'


def _overall(baseline: Record, other: Record, steady: Ratio | None) -> Ratio | None:
    """Only for finished runs that did the same work, and had the same help from a compile cache."""
    first, second = baseline.ranks[0], other.ranks[0]
    if {baseline.status, other.status} != {"finished"} or not first.steps or first.steps != second.steps:
        return None
    if first.cache_hits != second.cache_hits:
        return None
    # Without the imports, which only a kernel's first run pays for.
    ratio = (other.seconds - second.began) / (baseline.seconds - first.began)
    return Ratio(ratio, max(2 * throughput.RUN_TO_RUN, steady.margin if steady else 0))


class _LossGap:
    """Looks at each step once, so that a refresh costs the same however long the runs are."""

    def __init__(self) -> None:
        self._done = 0.0
        self.largest: tuple[float, int] | None = None

    def update(self, *records: Record) -> _LossGap:
        if not all(len(record.loss) for record in records):
            return self
        ready = min(record.loss.x.array[-1] for record in records)
        spans = [slice(*np.searchsorted(r.loss.x.array, [self._done, ready], side="right")) for r in records]
        (steps, losses), (other_steps, other_losses) = (
            (record.loss.x.array[span], record.loss.y.array[span])
            for record, span in zip(records, spans, strict=True)
        )
        common, here, there = np.intersect1d(steps, other_steps, return_indices=True)
        with np.errstate(invalid="ignore"):
            gaps = np.nan_to_num(np.abs(losses[here] - other_losses[there]), nan=np.inf, posinf=np.inf)
        if len(gaps) and (self.largest is None or gaps.max() > self.largest[0]):
            self.largest = (float(gaps.max()), int(common[gaps.argmax()]))
        self._done = ready
        return self


_gaps: weakref.WeakKeyDictionary[Record, weakref.WeakKeyDictionary[Record, _LossGap]] = (
    weakref.WeakKeyDictionary()
)


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    for name in {**before, **after}:
        if before.get(name) != after.get(name):
            old, new = ("unset" if value is None else value for value in (before.get(name), after.get(name)))
            yield f"{name} {old} → {new}"


def _differences(baseline: Record, other: Record) -> list[str]:
    def facts(record: Record) -> dict[str, Any]:
        manifest = record.manifest
        settings = {
            n: v for n, v in msgspec.structs.asdict(manifest.settings).items() if n not in _NOT_SETTINGS
        }
        return {**settings, "device": manifest.device, "commit": manifest.commit, **manifest.variables}

    old, new = baseline.manifest, other.manifest
    # Format 1 recorded only a few packages.
    packages = old.versions.keys() & new.versions.keys() if 1 in (old.format, new.format) else None
    versions = [
        {n: v for n, v in m.versions.items() if packages is None or n in packages} for m in (old, new)
    ]
    command = [f"command `{old.target}` → `{new.target}`"] if old.target != new.target else []
    hits = _changes(*({"graphs from the cache": record.ranks[0].cache_hits} for record in (baseline, other)))
    return [*_changes(facts(baseline), facts(other)), *command, *hits, *_changes(*versions)]


def contrast(baseline: Run, run: Run) -> Contrast:
    first, second = baseline.record, run.record
    with run.lock:
        steady = throughput.steady_ratio(first, second)
        gap = _gaps.setdefault(second, weakref.WeakKeyDictionary()).setdefault(first, _LossGap())
        return Contrast(
            run.name,
            baseline.name,
            steady,
            _overall(first, second, steady),
            len(second.ranks[0].compiles) - len(first.ranks[0].compiles),
            gap.update(first, second).largest,
            _differences(first, second),
        )


def row(run: Run) -> list[str]:
    with run.lock:
        measured = figures.measure(run.record)
    cached = f" (+{measured.cache_hits:,} cached)" if measured.cache_hits else ""
    return [
        run.name,
        describe(run.settings),
        run.status,
        f"{measured.steps:,}",
        format_seconds(measured.seconds),
        format_number(measured.compiles) + cached,
        format_seconds(measured.compile_seconds),
        format_number(measured.steady_samples_per_second),
        format_number(measured.steady_tokens_per_second),
        format_number(measured.global_batch_size),
        format_bytes(measured.peak_host_bytes),
        format_bytes(measured.peak_device_bytes),
        format_number(measured.final_loss),
    ]


def tabulate(runs: Sequence[Run]) -> Comparison:
    return Comparison([row(run) for run in runs], [contrast(runs[0], run) for run in runs[1:]], runs)


def compare(*runs: Run | str | os.PathLike[str]) -> Comparison:
    """Compare runs, or run folders, with the first of them."""
    return tabulate([run if isinstance(run, Run) else load(run) for run in runs])
