"""What a move to the device broke, or that there was none."""

from __future__ import annotations

from collections.abc import Iterator

from xla_dash.findings.finding import Finding, clues
from xla_dash.record.reader import Record


def find_off_device(record: Record) -> Iterator[Finding]:
    clue = next(clues(record, "off-device"), None)
    if clue and not record.ranks[0].executions:
        yield Finding.at(
            clue.place,
            "not-on-xla",
            f"The model trains on `{clue.subject}`, and no graph has run on the XLA device.",
            "Move the model and batches with `.to(torch_xla.device())`. For a Trainer, unset USE_TORCH_XLA.",
            step=clue.step,
        )


def find_stale_optimizer(record: Record) -> Iterator[Finding]:
    for clue in clues(record, "stale-optimizer"):
        effect = "nothing trains" if clue.share == 1 else f"{clue.share or 0:.0%} of them never train"
        yield Finding.at(
            clue.place,
            "stale-optimizer",
            f"The optimizer holds the weights from before the move to the device replaced them, so {effect}.",
            "Create the optimizer after `model.to(device)`.",
            step=clue.step,
        )


def find_untied_weights(record: Record) -> Iterator[Finding]:
    for clue in clues(record, "untied"):
        yield Finding.at(
            clue.place,
            "untied-weights",
            f"`{clue.before}` and `{clue.subject}` were one tensor. The move to the device made them two,"
            " which now train apart.",
            "Tie them again after the move, and before you create the optimizer. A Trainer calls the"
            " model's `tie_weights()` for that.",
            step=clue.step,
        )
