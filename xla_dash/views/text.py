"""A run in words: the status line and the report."""

from __future__ import annotations

from collections.abc import Sequence

from xla_dash import figures
from xla_dash.comparison import COLUMNS, row
from xla_dash.record import folder
from xla_dash.record.reader import Record
from xla_dash.record.schema import Plan
from xla_dash.stored import Run
from xla_dash.units import (
    counted,
    describe_holders,
    format_bytes,
    format_number,
    format_seconds,
    format_shape,
)


def _activity(record: Record) -> tuple[str, float]:
    """What the run is doing, and for how long it has been."""
    doing = record.ranks[0].doing
    if record.end:
        return record.status, 0.0
    if folder.stop_requests(record.path):
        return "stopping", 0.0
    return (doing.activity, record.seconds - doing.time) if doing else ("importing", record.seconds)


def _expected_steps(run: Run, earlier: Sequence[Run]) -> int | None:
    """A plain loop does not say how long it is, but an earlier run of it does."""
    alike = (run.target, run.settings.nprocs, "finished", None)
    lengths = [
        other.steps
        for other in earlier
        if (other.target, other.settings.nprocs, other.status, other.settings.steps) == alike
    ]
    return lengths[-1] if lengths and run.status == "running" else None


def status(run: Run, earlier: Sequence[Run] = ()) -> tuple[list[str], float | None]:
    """The parts of the status line, and the share of the run that is done."""
    with run.lock:
        record = run.record
        measured = figures.measure(record)
        total = measured.total_steps or _expected_steps(run, earlier)
        total = total if total and total >= measured.steps else None
        left = figures.seconds_left(record, total) if total and not record.end else None
    activity, lasted = _activity(record)
    parts = [
        activity
        if record.end or activity in ("training", "stopping")
        else f"{activity} for {max(lasted, 0):.0f} s"
    ]
    if measured.steps or total:
        parts.append(f"step {measured.steps:,} of {total:,}" if total else f"step {measured.steps:,}")
    parts.append(format_seconds(measured.seconds))
    if left is not None:
        parts.append(f"ETA {format_seconds(left)}")
    if measured.steady_samples_per_second:
        parts.append(f"{format_number(measured.steady_samples_per_second)} samples/s between compiles")
    if measured.compiles or activity == "compiling":
        compiling = (measured.compile_seconds or 0) + (lasted if activity == "compiling" else 0)
        share = min(1, compiling / measured.seconds)
        parts.append(f"{counted(measured.compiles or 0, 'compile')}, {share:.0%} of the time")
    if measured.cache_hits:
        parts.append(f"{measured.cache_hits:,} from the compile cache")
    if measured.global_batch_size:
        parts.append(f"global batch {measured.global_batch_size}")
    return parts, measured.steps / total if total else None


def describe_plan(plan: Plan) -> str:
    saved = plan.seconds_saved
    gain = f" About {format_seconds(saved)} saved." if saved and saved > 0 else ""
    buckets = ", ".join(format_shape(list(bucket)) for bucket in plan.buckets)
    return (
        f"Bucketing ran {counted(plan.shapes, 'shape')} as {buckets}."
        f" Its padding is {plan.padding_share:.0%} of the positions.{gain}"
    )


def ram_breakdown(run: Run) -> dict[str, str]:
    ram = run.record.ram
    phases = ", ".join(f"{phase} {format_bytes(size)}" for phase, size in ram.by_phase.copy().items())
    holders = describe_holders(ram.fullest.holders, most=8) if ram.fullest else ""
    return {label: words for label, words in (("Peak by phase", phases), ("At the peak", holders)) if words}


def messages(run: Run) -> list[str]:
    plan = run.record.ranks[0].plan
    return [*map(str, run.findings), *([describe_plan(plan)] if plan else []), *run.notes]


def report(run: Run, with_error: bool = True) -> str:
    rows = [*zip(COLUMNS, row(run), strict=True)]
    rows += ram_breakdown(run).items()
    rows += [("Target", run.record.manifest.target), ("Folder", str(run.path))]
    if patches := run.record.ranks[0].patches:
        rows.append(("Patches", ", ".join(patches)))
    table = "\n".join(f"{label:<18}{value}" for label, value in rows)
    return "\n\n".join([table, *messages(run), *([run.error] if with_error and run.error else [])])
