"""Compiles beyond a run's warm-up."""

from __future__ import annotations

from collections.abc import Iterator

from xla_dash.findings.finding import Finding, bucketing_fix, clues, place_of
from xla_dash.record.reader import Record
from xla_dash.record.schema import Compile
from xla_dash.units import counted, format_seconds, format_shape

# A full batch and a short last one are ordinary; so are the few shapes of a bucketed run.
_ORDINARY_SHAPES = 2
_ORDINARY_BUCKETS = 8
# Step 2, the first log and the step after the first evaluation each have a graph of their own.
_ORDINARY_VARIANTS = 3


def _training_compiles(record: Record) -> list[Compile]:
    return [event for event in record.ranks[0].compiles if event.during == "training"]


def _seconds(compiles: list[Compile]) -> float:
    return sum(event.seconds for event in compiles)


def _share(record: Record, seconds: float) -> str:
    return f"{min(1, seconds / record.seconds):.0%} of the run"


def _on_known_shapes(record: Record) -> list[Compile]:
    """The compiles of steps whose batch had been seen before."""
    first_step: dict[str, int] = {}
    compiles = _training_compiles(record)
    return [event for event in compiles if first_step.setdefault(str(event.shapes), event.step) != event.step]


def find_missing_boundary(record: Record) -> Iterator[Finding]:
    for clue in clues(record, "unbounded-steps"):
        later = [event for event in record.ranks[0].compiles if event.step > 1]
        replays = (
            f" Each read compiles all of it again: {counted(len(later), 'compile')} so far." if later else ""
        )
        yield Finding.at(
            clue.place,
            "missing-step-boundary",
            f"Nothing ends the graph after an update, so it grows with every step.{replays}",
            "Call `torch_xla.sync()` after the optimizer's step, or wrap the loader in `MpDeviceLoader`.",
            step=clue.step,
            seconds=_seconds(later) or None,
        )
        return
    for clue in clues(record, "unbounded-micro-batches"):
        by_hand = "Call `torch_xla.sync()` after each `backward()`."
        fix, toggles = bucketing_fix(record, by_hand) if clue.subject == "Trainer" else (by_hand, {})
        yield Finding.at(
            clue.place,
            "missing-step-boundary",
            "Nothing ends the graph between micro-batches, so one graph holds all of an update's passes.",
            fix,
            step=clue.step,
            toggles=toggles,
        )
        return


def find_shape_change(record: Record) -> Iterator[Finding]:
    by_shape: dict[str, list[Compile]] = {}
    for event in _training_compiles(record):
        if event.shapes:
            by_shape.setdefault(str(event.shapes), []).append(event)
    if len(by_shape) <= (_ORDINARY_BUCKETS if record.manifest.settings.bucketing else _ORDINARY_SHAPES):
        return
    first, second, *_ = groups = list(by_shape.values())
    before, after = first[0].shapes, second[0].shapes
    name = next((name for name in after if name in before and before[name] != after[name]), None)
    if name is None:
        return
    changed = [
        str(n) for n, sizes in enumerate(zip(before[name], after[name], strict=False)) if len(set(sizes)) > 1
    ]
    dimensions = f" (dimension{'s' * (len(changed) > 1)} {' and '.join(changed)})" if changed else ""
    seconds = sum(_seconds(group) for group in groups[1:])
    fix, toggles = bucketing_fix(record, "Bucketing could not pad this. Pad to a few fixed sizes yourself.")
    yield Finding.at(
        place_of(record, "batch-shape"),
        "shape-change",
        f"Step {second[0].step} recompiled ({format_seconds(_seconds(second))}): `{name}` went from"
        f" {format_shape(before[name])} to {format_shape(after[name])}{dimensions}."
        f" {len(groups)} shapes so far, {_share(record, seconds)}.",
        fix,
        step=second[0].step,
        seconds=seconds,
        toggles=toggles,
    )


_CAUSES = {
    "inner-shape": (
        "shape-change",
        "the result of {subject} went from {before} to {after}",
        "Keep its size fixed: multiply by a mask or use `torch.where`, in place of selecting or slicing.",
    ),
    "argument": (
        "value-in-graph",
        "`{before}` became `{after}`, and that value is compiled into the graph",
        "Do this on the host before `.to(device)`, or pass the value as a tensor, as to `index_select`.",
    ),
    "branch": (
        "value-in-graph",
        "this line's `{subject}` ran {after}, against {before} in the step before",
        "Run the same operations at every step, and choose among their results with `torch.where`.",
    ),
    "live-tensors": (
        "value-in-graph",
        "it ran the same operations, but another set of tensors was alive at its end",
        "Let go of tensors that you no longer need before `torch_xla.sync()`.",
    ),
}


def find_value_in_graph(record: Record) -> Iterator[Finding]:
    """Also a shape that changes inside the model, which shows in the same way."""
    compiles = _on_known_shapes(record)
    steps = len({event.step for event in compiles})
    if steps <= _ORDINARY_VARIANTS or any(clues(record, "unbounded-steps")):
        return
    causes = (
        list(clues(record, "inner-shape", "argument", "branch")) or list(clues(record, "live-tensors"))[:1]
    )
    for clue in causes:
        code, what, fix = _CAUSES[clue.kind]
        cost = _seconds([event for event in compiles if event.step == clue.step])
        seconds = _seconds(compiles) / len(causes)
        yield Finding.at(
            clue.place,
            code,
            f"Step {clue.step} recompiled ({format_seconds(cost)}) with the same batch shapes:"
            f" {what.format(subject=clue.subject, before=clue.before, after=clue.after)}."
            f" {steps} such steps so far, {_share(record, _seconds(compiles))}.",
            fix,
            step=clue.step,
            seconds=seconds,
        )
