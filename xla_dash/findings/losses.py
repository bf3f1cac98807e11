"""What the losses give away."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from xla_dash.findings.finding import Finding, clues, place_of
from xla_dash.record.reader import Record

_STEPS_COMPARED = 3
_MOST_LOST = 0.5


def find_bad_loss(record: Record) -> Iterator[Finding]:
    index = record.loss.y.first_non_finite
    if index is not None:
        kind = "NaN" if np.isnan(record.loss.y.array[index]) else "infinite"
        step = int(record.loss.x.array[index])
        yield Finding.at(
            place_of(record, "loss"),
            "bad-loss",
            f"The loss was {kind} at step {step}.",
            "Lower the learning rate, or look in that step's batch for rows that are all padding.",
            step=step,
        )


def find_lost_updates(record: Record) -> Iterator[Finding]:
    clue = next(clues(record, "rounding"), None)
    if clue and (clue.share or 0) > _MOST_LOST:
        by_toggle = record.manifest.settings.bf16_weights
        yield Finding.at(
            clue.place,
            "bad-loss",
            f"At step {clue.step}, {clue.share:.0%} of the weights sampled did not change: their updates are"
            " too small for bf16, and are rounded away.",
            "Keep the weights in fp32, and use `--bf16` for mixed precision.",
            step=clue.step,
            toggles={"bf16": True, "bf16_weights": False} if by_toggle else {},
        )


def find_unsharded_data(record: Record) -> Iterator[Finding]:
    first, *others = (rank.values["loss"].y.array[:_STEPS_COMPARED] for rank in record.ranks)
    # fairseq shards by itself, and gives every rank the loss of the whole update.
    if not others or len(first) < _STEPS_COMPARED or "fairseq-flags" in record.ranks[0].patches:
        return
    if all(np.array_equal(first, other) for other in others):
        yield Finding(
            "unsharded-data",
            f"All {len(record.ranks)} replicas had the same losses, so they repeat each other's work.",
            "Give the loader `sampler=DistributedSampler(dataset, xr.world_size(), xr.global_ordinal())`.",
        )
