"""A run's lines, thinned for plotting. The widget and the saved picture both draw these."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from xla_dash.record.columns import Floats, Series
from xla_dash.record.rank import Rank
from xla_dash.record.reader import Record
from xla_dash.record.schema import Compile
from xla_dash.stored import Run
from xla_dash.units import counted, format_seconds, format_shape
from xla_dash.views import band, thinning

# Okabe and Ito's palette, which people with any common colour blindness can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9")
PANELS = {"host": "Host RAM", "device": "Device memory", "compiles": "Compiles per step", "loss": "Loss"}
METRIC = "metric:"
_MOST_METRIC_PANELS = 8
_MOST_COMPILE_MARKS = 300


class Window(NamedTuple):
    """The part of the axis that the user has zoomed in on."""

    axis: Literal["steps", "time"]
    low: float
    high: float


@dataclass(frozen=True)
class Trace:
    panel: str
    # None where the line stands for the whole run.
    rank: int | None
    steps: Floats
    time: Floats
    y: Floats
    hover: list[str] | None = None
    band: Literal["low", "high", "median"] | None = None


def _step_at(rank: Rank, time: Floats) -> Floats:
    """With fractions, so that what happens during one long step is spread over it."""
    ends = rank.time.array
    if not len(ends):
        return np.zeros(len(time))
    after = np.minimum(np.searchsorted(ends, time), len(ends) - 1)
    began = np.where(after > 0, ends[after - 1], 0.0)
    steps: Floats = after + np.clip((time - began) / np.maximum(ends[after] - began, 1e-9), 0, 1)
    return steps


def _time_at(rank: Rank, steps: Floats) -> Floats:
    if not rank.steps:
        return np.zeros(len(steps))
    times: Floats = rank.time.array.take(steps.astype(int) - 1, mode="clip")
    return times


class RunTraces:
    """Remembers the thinning of one run's series from refresh to refresh."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._thinners: dict[tuple[str, int | None], thinning.Thinner] = defaultdict(thinning.Thinner)

    def traces(self, ranks_apart: bool = False, window: Window | None = None) -> list[Trace]:
        with self.run.lock:
            return [trace for trace in self._all(self.run.record, ranks_apart, window) if len(trace.y)]

    def _all(self, record: Record, ranks_apart: bool, window: Window | None) -> Iterator[Trace]:
        first = record.ranks[0]
        bounds = np.array(window[1:] if window else (0.0, 0.0))
        in_steps = _step_at(first, bounds) if window and window.axis == "time" else bounds
        in_time = _time_at(first, bounds) if window and window.axis == "steps" else bounds

        def pick(
            key: tuple[str, int | None], values: Floats, locate: Callable[[], thinning.Indices]
        ) -> thinning.Indices:
            kept = self._thinners[key].indices(values)
            if window is None or len(kept) == len(values):
                return kept
            low, high = np.clip(locate() + np.array([-1, 1]), 0, len(values))
            return np.union1d(
                kept, thinning.extremes(values, np.arange(low, high), thinning.bin_width(int(high - low)))
            )

        def by_step(panel: str, label: int | None, rank: Rank, series: Series) -> Trace:
            kept = pick((panel, label), series.y.array, lambda: np.searchsorted(series.x.array, in_steps))
            steps = series.x.array[kept]
            return Trace(panel, label, steps, _time_at(rank, steps), series.y.array[kept])

        host = record.host_bytes
        kept = pick(("host", None), host.y.array, lambda: np.searchsorted(host.x.array, in_time))
        yield Trace("host", None, _step_at(first, host.x.array[kept]), host.x.array[kept], host.y.array[kept])

        if ranks_apart and len(record.ranks) > band.MOST_LINES:
            yield from _bands(record, by_step("loss", None, first, record.loss).steps)
            return
        apart = ranks_apart and len(record.ranks) > 1
        for number, rank in enumerate(record.ranks if apart else [first]):
            label = number if apart else None
            if rank.device_bytes.peak:
                kept = pick(("device", label), rank.device_bytes.array, lambda: in_steps.astype(np.intp))
                yield Trace(
                    "device",
                    label,
                    kept.astype(float) + 1,
                    rank.time.array[kept],
                    rank.device_bytes.array[kept],
                )
            yield _compile_marks(rank, label)
            yield by_step("loss", label, rank, rank.values["loss"] if apart else record.loss)
            for name in [name for name in rank.values if name != "loss"][:_MOST_METRIC_PANELS]:
                yield by_step(METRIC + name, label, rank, rank.values[name])


def _bands(record: Record, steps: Floats) -> Iterator[Trace]:
    """`steps` are those that thinning kept of the mean loss, so they hold its spikes."""
    first, ranks = record.ranks[0], record.ranks
    time = _time_at(first, steps)
    losses = [rank.values["loss"] for rank in ranks]
    rows = {"loss": [band.values_at(loss.x.array, loss.y.array, steps) for loss in losses]}
    if first.device_bytes.peak:
        index = steps.astype(int) - 1
        rows["device"] = [
            r.device_bytes.array.take(index, mode="clip") if r.steps else steps * np.nan for r in ranks
        ]
    for panel, values in rows.items() if len(steps) else ():
        summary = band.summarise(values)
        yield Trace(panel, None, steps, time, summary.low, band="low")
        yield Trace(panel, None, steps, time, summary.high, band="high")
        yield Trace(panel, None, steps, time, summary.median, band="median")
        yield from (Trace(panel, number, steps, time, y) for number, y in summary.outliers.items())
    busiest = max(range(len(ranks)), key=lambda number: len(ranks[number].compiles))
    yield from (_compile_marks(ranks[number], number) for number in sorted({0, busiest}))


def _compile_marks(rank: Rank, label: int | None) -> Trace:
    by_step: dict[int, list[Compile]] = defaultdict(list)
    for event in rank.compiles:
        by_step[event.step].append(event)
    groups = list(by_step.values())
    if len(groups) > _MOST_COMPILE_MARKS:
        groups = [groups[i] for i in np.linspace(0, len(groups) - 1, _MOST_COMPILE_MARKS).astype(int)]
    return Trace(
        "compiles",
        label,
        np.array([group[0].step for group in groups], dtype=float),
        np.array([group[-1].time for group in groups]),
        np.array([len(group) for group in groups], dtype=float),
        [_describe(group) for group in groups],
    )


def _describe(compiles: list[Compile]) -> str:
    cost = (
        f"{counted(len(compiles), 'compile')} in {format_seconds(sum(event.seconds for event in compiles))}"
    )
    shapes = [f"{name} {format_shape(shape)}" for name, shape in compiles[0].shapes.items()]
    return ", ".join([cost, *shapes[:2]])
