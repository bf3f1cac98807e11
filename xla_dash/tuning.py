"""Finds the fastest toggles by short trials, one toggle at a time."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from xla_dash import devices, figures, ram_forecast
from xla_dash.settings import Settings, as_options, describe
from xla_dash.stored import Run
from xla_dash.units import format_bytes, format_seconds

TRIAL_STEPS = 20
# The share by which the mean loss of a trial's second half may differ from the first trial's.
_LOSS_TOLERANCE = 0.05
# A smaller gain is noise, and not worth a change.
_LEAST_GAIN = 0.05
_ASSUMED_STEPS = 1000


@dataclass(frozen=True)
class Advice:
    """`best` is None if the target itself failed or tuning was stopped."""

    best: Settings | None
    lines: list[str]


def forecast_seconds(run: Run, steps: float) -> float:
    """Training time for `steps` steps. Each doubling is taken to compile as much as the trial's last."""
    first = run.record.ranks[0]
    pace = figures.measure(run.record).steady_step_seconds
    if pace is None:  # It compiled at every step.
        later_compiles = sum(event.seconds for event in first.compiles if event.step > 1)
        pace = max(0.0, float(np.ptp(first.time.array)) - later_compiles) / max(first.steps - 1, 1)
    late = sum(
        event.seconds
        for event in first.compiles
        if event.step > first.steps / 2 and event.during == "training"
    )
    # Bucketing's late compiles are its plan being filled in, or a short last batch, not a trend.
    doublings = 0.0 if run.settings.bucketing else math.log2(max(steps / first.steps, 1))
    return first.compile_seconds + late * doublings + pace * steps


def _late_loss(run: Run) -> float:
    losses = run.record.loss.y.array
    return float(np.mean(losses[len(losses) // 2 :])) if len(losses) else math.nan


def _problem(run: Run) -> str | None:
    if run.status != "finished":
        reason = (run.error or run.status).strip().splitlines()
        return f"{run.status}: {reason[0] if reason[0].endswith('.') else reason[-1]}"
    return None if run.steps else "it made no optimizer update"


def tune(trial: Callable[[Settings], Run], settings: Settings) -> Advice:
    """`trial` runs the target with the settings that it is given, to its end."""
    best = replace(settings, bucketing=False, buckets=(), bf16=None, bf16_weights=False, nprocs=1)

    def attempt(tried: Settings) -> Run:
        return trial(
            replace(tried, steps=settings.steps or TRIAL_STEPS, out=None, name=f"tune {describe(tried)}")
        )

    baseline = best_run = attempt(best)
    if problem := _problem(baseline):
        return Advice(None, [f"The first trial gave nothing to go on: {problem}"])
    manifest, batch = baseline.record.manifest, figures.measure(baseline.record).global_batch_size
    known_steps = baseline.record.ranks[0].facts.total_steps
    steps = known_steps or _ASSUMED_STEPS
    least = forecast_seconds(baseline, steps)
    lines = [f"Forecast for {steps:,} steps{'' if known_steps else ' (the target does not say how many)'}:"]
    lines.append(f"stock: {format_seconds(least)}")

    most_replicas = devices.resolve_nprocs(
        devices.detect({**os.environ, "PJRT_DEVICE": manifest.device}), "all", False
    )
    for change in ({"bucketing": True}, {"bf16": True}, {"nprocs": most_replicas}):
        tried = replace(best, **change)
        if tried == best:
            continue
        needed = ram_forecast.forecast(best_run.record, tried)
        if needed and not needed.fits:
            lines.append(
                f"{describe(tried)}: skipped, as it may need {format_bytes(needed.bytes)} of host RAM"
            )
            continue
        run = attempt(tried)
        if run.status == "stopped":
            return Advice(None, [*lines, "Tuning was stopped."])
        if problem := _problem(run):
            lines.append(f"{describe(tried)}: {problem}")
            continue
        # More replicas may take more samples a step, and so need fewer steps for the same data.
        own_batch = figures.measure(run.record).global_batch_size
        seconds = forecast_seconds(run, steps * batch / own_batch if batch and own_batch else steps)
        expected, found = _late_loss(baseline), _late_loss(run)
        agrees = abs(found - expected) <= _LOSS_TOLERANCE * abs(expected)
        remark = "" if agrees else f", but its loss is {found:.4g} against {expected:.4g}"
        remark += f", at a global batch of {own_batch}" if own_batch != batch else ""
        lines.append(f"{describe(tried)}: {format_seconds(seconds)}{remark}")
        if agrees and seconds < (1 - _LEAST_GAIN) * least:
            best, best_run, least = tried, run, seconds
    chosen = {"bucketing": best.bucketing, "bf16": best.bf16, "nprocs": best.nprocs != 1 and best.nprocs}
    return Advice(best, [*lines, f"Recommended: {as_options(chosen) or 'no options'}"])
