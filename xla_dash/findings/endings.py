"""Why a run ended badly: one finding, from the most telling evidence that there is."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from xla_dash import ram_forecast
from xla_dash.devices import signs
from xla_dash.findings.finding import Finding
from xla_dash.findings.hangs import find_rank_hang
from xla_dash.record.ram import phases_at
from xla_dash.record.reader import Record
from xla_dash.record.schema import End, Place
from xla_dash.settings import as_options
from xla_dash.units import describe_holders, format_bytes

_SMALLER = "Use a smaller batch with gradient accumulation, shorter sequences, or `--bf16`."
_COMPILER_ERRORS = {
    "too-many-instructions": (
        "The graph has too many instructions for neuronx-cc",
        "Use a smaller batch, call `torch_xla.sync()` more often, or partition the model.",
    ),
    "graph-too-large": (
        "neuronx-cc found that the graph needs more memory than the device has",
        f"{_SMALLER} Past that, use model parallelism.",
    ),
    "unsupported-operator": (
        "neuronx-cc does not support an operator of the graph",
        "Replace the operator that the message names, or run it on the host.",
    ),
    "compiler-killed": (
        "neuronx-cc was killed, which usually means that host RAM ran out",
        "Use a smaller batch or `--bf16`, fewer workers, or a host with more RAM or swap.",
    ),
    "cached-failure": (
        "neuronx-cc did not try, because an earlier failed or interrupted compile of this graph is cached",
        "Run once with `NEURON_CC_FLAGS=--retry_failed_compilation`.",
    ),
    "compiler-failed": (
        "neuronx-cc failed",
        "Read its message in the output. Retry with `NEURON_CC_FLAGS=--retry_failed_compilation`.",
    ),
}
_DEVICE_OOM = {
    "graph-oom": "A graph needs more memory than the device has",
    "buffer-oom": "The device's memory ran out",
}
_PHASES = {
    "importing": "importing",
    "waiting": "loading the model",
    "loading": "loading the model and data",
    "moving": "moving the model to the device",
    "saving": "saving a checkpoint",
}
_CRASHES = {
    "SIGSEGV": "a segmentation fault",
    "SIGABRT": "an abort",
    "SIGBUS": "a bus error",
    "SIGILL": "an illegal instruction",
    "SIGFPE": "an arithmetic fault",
}
# XLA's CPU device keeps hundreds of memory mappings a graph, and Linux allows 65,530.
_MANY_GRAPHS = 100
_RECENT_SECONDS = 120


def find_cause_of_end(record: Record) -> Iterator[Finding]:
    end, failure = record.end, record.failure
    if end is None or end.status not in ("failed", "killed"):
        return
    seen, said = _vendors_words(record, end), _error_line(failure.text) if failure else str(end.reason)
    place = end.place
    if failure and failure.file and failure.line and not end.signal:
        place = Place(failure.file, failure.line, failure.source)
    step = record.ranks[0].steps + 1 if record.ranks[0].steps else None

    def finding(code: str, message: str, fix: str, **more: Any) -> Finding:
        return Finding.at(place, code, message, fix, step=step, **more)

    if kind := next((kind for kind in _COMPILER_ERRORS if kind in seen), None):
        what, fix = _COMPILER_ERRORS[kind]
        yield finding("compiler-error", f"{what}: {seen[kind]}", fix)
    elif (
        end.out_of_memory
        or end.over_memory_limit
        or "allocation-failed" in seen
        or re.match(r"(numpy\S*)?MemoryError", said)
    ):
        yield _host_oom(record, end, place, step)
    elif kind := next((kind for kind in _DEVICE_OOM if kind in seen), None):
        toggles = {} if record.manifest.settings.bf16 else {"bf16": True}
        message = f"{_DEVICE_OOM[kind]}, and it is not host RAM: {seen[kind]}"
        yield finding("device-oom", message, _SMALLER, toggles=toggles)
    elif end.signal in _CRASHES:
        yield finding("crash", *_crash(record, end))
    elif end.status == "killed":
        calm = " Nothing shows that memory was short." if end.signal == "SIGKILL" else ""
        first = failure.text if failure and end.signal else end.reason
        yield finding(
            "killed", f"{first}{calm}", "Look for what ended it, such as a time limit, a restart or `kill`."
        )
    elif not any(find_rank_hang(record)):
        yield finding("exception", f"{_who(record)}{said}", "The traceback or the output has the details.")


def _vendors_words(record: Record, end: End) -> dict[str, str]:
    """By kind of sign. A target may have caught an earlier error and gone on, so only the last ones count."""
    failure = record.failure
    raised = dict(signs.found_in(failure.text)) if failure else {}
    if end.signal == "SIGKILL" or (
        failure and not end.signal and not raised and "RuntimeError" not in failure.text
    ):
        return {}
    return {sign.kind: sign.text for sign in record.signs if sign.time > end.time - _RECENT_SECONDS} | raised


def _error_line(text: str) -> str:
    """The last exception's first line, or the first line of our own refusal."""
    lines = text.rpartition('\n  File "')[2].splitlines()
    return next((line for line in lines["Traceback" in text :] if line and not line[0].isspace()), "")[:300]


def _who(record: Record) -> str:
    first = record.failure
    numbers = [number for number, rank in enumerate(record.ranks) if first and rank.failure is first]
    return f"Rank {numbers[0]}: " if numbers and len(record.ranks) > 1 else ""


def _crash(record: Record, end: End) -> tuple[str, str]:
    message = f"{_who(record)}The process died of {_CRASHES[str(end.signal)]} ({end.signal}) in native code."
    graphs = len(record.ranks[0].compiles)
    if record.manifest.device == "CPU" and graphs > _MANY_GRAPHS:
        why = f"{graphs} compiled graphs may have used up the memory mappings that Linux allows."
        return f"{message} {why}", "Stop the recompiles, or raise `vm.max_map_count`."
    return (
        message,
        "Check with `xla-dash doctor` that torch and torch-xla match. If they do, report this stack.",
    )


def _host_oom(record: Record, end: End, place: Place | None, step: int | None) -> Finding:
    # A killed replica's partners go on for a moment, so the phase is that of the last high point.
    times, sizes = record.host_bytes.x.array[-64:], record.host_bytes.y.array[-64:]
    replica_died = len(record.ranks) > 1 and not end.over_memory_limit and len(times)
    when = float(times[np.flatnonzero(sizes == sizes.max())[-1]]) if replica_died else end.time
    phase = phases_at(record.ranks, np.array([when]))[0]
    fullest, limit = record.ram.fullest, format_bytes(record.manifest.host_limit_bytes)
    held = f" At its fullest: {describe_holders(fullest.holders)}." if fullest else ""
    doing = [n for n, rank in enumerate(record.ranks) if phases_at([rank], np.array([when]))[0] == phase]
    who = f"rank {doing[0]} was" if len(doing) == 1 else "the ranks were"
    failure = record.failure
    victim = f" {failure.text}" if failure and end.signal else ""
    toggles = ram_forecast.smaller_settings(record, phase)
    otherwise = "hold less data in memory, use fewer data loader workers, or use a larger host"
    return Finding.at(
        place,
        "host-oom",
        f"Host RAM ran out at its limit of {limit}, while {who} {_PHASES.get(phase, phase)}.{victim}{held}",
        f"Run with `{as_options(toggles)}`. Past that, {otherwise}."
        if toggles
        else f"{otherwise.capitalize()}.",
        step=step,
        bytes=int(record.host_bytes.y.peak or 0) or None,
        toggles=toggles,
    )
