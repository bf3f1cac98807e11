"""Time in which the host and the device wait for each other."""

from __future__ import annotations

import re
from collections.abc import Iterator

from xla_dash.findings.finding import Finding, bucketing_fix, clues, place_of
from xla_dash.findings.recompiles import find_value_in_graph
from xla_dash.record.reader import Record
from xla_dash.units import format_seconds

_SPOKEN = {
    "__bool__": "A truth test",
    "__repr__": "Printing a tensor",
    "__format__": "Formatting a tensor",
    "__float__": "`float()`",
    "__int__": "`int()`",
    "__index__": "Using a tensor as a size or an index",
    "__getitem__": "Using a tensor as a size or an index",
}
# The libraries' own reads, which bucketing's patches remove.
_REMOVED_BY_BUCKETING = re.compile(
    r"transformers/(masking_utils|modeling_attn_mask_utils)\.py"
    r"|fairseq/(trainer|models/transformer/transformer_decoder)\.py"
)
_DATA_DEPENDENT = re.compile(r"nonzero|masked_select|unique|bincount|repeat_interleave")
_INPUT_BOUND_SHARE = 0.3


def _cost(seconds: float | None) -> str:
    return f" The waits add up to about {format_seconds(seconds)}." if seconds and seconds >= 0.1 else ""


def find_host_reads(record: Record) -> Iterator[Finding]:
    if any(clues(record, "unbounded-steps")):
        return  # There, the reads are all that runs the graph.
    told = {clue.place for clue in clues(record, "inner-shape", "fallback")}
    for clue in sorted(clues(record, "cut", "stall"), key=lambda clue: clue.kind):
        if clue.place in told:
            continue
        told.add(clue.place)
        effect = (
            "cuts every step's graph in two" if clue.kind == "cut" else "waits for the device at every step"
        )
        fix = "To log it, use `xla_dash.log(name=tensor)`, or read it every few dozen steps after the sync."
        if clue.subject in ("__bool__", "__index__", "__getitem__"):
            fix = "Keep the choice on the device, with `torch.where`, `clamp` or a mask."
        library = clue.place.library or "" if clue.place else ""
        toggles: dict[str, object] = {}
        if _REMOVED_BY_BUCKETING.match(library) and clue.subject == "__bool__":
            fix, toggles = bucketing_fix(record, fix)
        elif re.match(r"(transformers|fairseq)/(trainer|logging)", library):
            fix = "Log less often, with `logging_steps` or `--log-interval`."
        what = _SPOKEN.get(clue.subject, f"`.{clue.subject.strip('_')}()`")
        yield Finding.at(
            clue.place,
            "host-read",
            f"{what} reads a value on the host, which {effect}.{_cost(clue.seconds)}",
            fix,
            step=clue.step,
            seconds=clue.seconds,
            toggles=toggles,
        )


def find_cpu_fallback(record: Record) -> Iterator[Finding]:
    found = list(clues(record, "fallback"))
    reshaped, backward = [clue.place for clue in clues(record, "inner-shape")], place_of(record, "loss")
    for clue in found:
        is_echo = clue.place == backward and any(c.subject == clue.subject and c is not clue for c in found)
        if is_echo or (clue.place in reshaped and any(find_value_in_graph(record))):
            continue
        if _DATA_DEPENDENT.search(clue.subject):
            why = "its result's size depends on the data"
            fix = "Keep the size fixed: multiply by a mask or use `torch.where`, in place of selecting."
        else:
            why = "XLA has no version of it"
            fix = "Build it from operators that XLA has, or do it on the host before `.to(device)`."
        yield Finding.at(
            clue.place,
            "cpu-fallback",
            f"`{clue.subject}` leaves the device, because {why}. Each time, its inputs are computed and"
            f" copied to the host.{_cost(clue.seconds)}",
            fix,
            step=clue.step,
            seconds=clue.seconds,
        )


def find_input_bound(record: Record) -> Iterator[Finding]:
    latest = max(clues(record, "loader"), key=lambda clue: (clue.step, clue.share or 0), default=None)
    if latest and (latest.share or 0) >= _INPUT_BOUND_SHARE:
        yield Finding.at(
            latest.place,
            "input-bound",
            f"The device waited {format_seconds(latest.seconds)} for the data loader:"
            f" {latest.share:.0%} of the time between compiles.",
            "Give the loader more `num_workers`, or prepare the data once, before training.",
            step=2,
            seconds=latest.seconds,
        )
