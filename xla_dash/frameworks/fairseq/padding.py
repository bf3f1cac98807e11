"""Pads fairseq's samples in length and in rows, on the host, where a rehearsal shows that it is inert."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from xla_dash.worker.bucketing import rehearsal
from xla_dash.worker.bucketing.inputs import IGNORED_LABEL, extend
from xla_dash.worker.bucketing.planner import Planner

Sample = dict[str, Any]
SAMPLE_SIZE = ""
_TRIAL_PADDING = 3


def is_text_sample(sample: Any) -> bool:
    """Token inputs and one target, with every tensor batch first."""
    if not isinstance(sample, dict) or not isinstance(sample.get("net_input"), dict):
        return False
    source, target = sample["net_input"].get("src_tokens"), sample.get("target")
    if not isinstance(source, torch.Tensor) or not isinstance(target, torch.Tensor):
        return False
    tensors = [v for v in (*sample.values(), *sample["net_input"].values()) if isinstance(v, torch.Tensor)]
    is_tokens = source.dim() == 2 and source.dtype == torch.int64 and source.device.type == "cpu"
    return is_tokens and all(tensor.shape[:1] == source.shape[:1] for tensor in tensors)


def _map(sample: Sample, change: Callable[[str, torch.Tensor], torch.Tensor]) -> Sample:
    def over(part: Sample) -> Sample:
        return {name: change(name, v) if isinstance(v, torch.Tensor) else v for name, v in part.items()}

    return {**over(sample), "net_input": over(sample["net_input"])}


def _token_fields(sample: Sample) -> dict[str, int]:
    """The fields that run along a sentence, with their lengths."""
    inputs = sample["net_input"]
    fields = {
        name: t.shape[1] for name, t in inputs.items() if name.endswith("tokens") and torch.is_tensor(t)
    }
    target = sample["target"]
    if target.dim() == 2 and not target.is_floating_point() and target.shape[1] in fields.values():
        fields["target"] = target.shape[1]
    return fields


@dataclass
class Padder:
    """Pads the samples of training, or those of validation."""

    pad_token: int
    left_source: bool
    left_target: bool
    longest: int
    planner: Planner
    # Whether rows and length may be padded. None until rehearsed.
    free: tuple[bool, bool] | None = None
    # The criterion's results that count rows, and so must be told the true number.
    row_counts: set[str] = field(default_factory=set)

    def pad(self, sample: Sample) -> Sample:
        assert self.free is not None
        sizes = (len(sample["target"]), max(_token_fields(sample).values()))
        rows, length = self.planner.propose(sizes, self.free)
        length = max(sizes[1], min(length, self.longest))
        self.planner.accept(sizes, (rows, length))
        return self._add_rows(self._lengthen(sample, length) if self.free[1] else sample, rows)

    def _lengthen(self, sample: Sample, length: int) -> Sample:
        fields = _token_fields(sample)

        def lengthen(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if name not in fields:
                return tensor
            padded = extend(tensor, 1, length, self.pad_token)
            left = self.left_source if name == "src_tokens" else self.left_target
            return padded.roll(length - fields[name], 1) if left else padded

        return _map(sample, lengthen)

    def _add_rows(self, sample: Sample, rows: int) -> Sample:
        """A filler repeats the first row's inputs, since a row of padding alone gives NaN."""
        ignored = self.pad_token if "target" in _token_fields(sample) else IGNORED_LABEL
        return _map(
            sample, lambda name, tensor: extend(tensor, 0, rows, ignored if name == "target" else None)
        )

    def rehearse(self, sample: Sample, model: torch.nn.Module, criterion: Any) -> list[str]:
        """Find what may be padded. Returns the reasons for what may not."""
        fields = _token_fields(sample)
        spare = min(_TRIAL_PADDING, max(0, self.longest - max(fields.values())))
        cut = _TRIAL_PADDING - spare  # A full-length sample is shortened, to leave room for the trial.
        sample = _map(
            sample, lambda name, t: t[[0, -1]][:, : fields[name] - cut] if name in fields else t[[0, -1]]
        )
        length = max(_token_fields(sample).values()) + _TRIAL_PADDING

        def results(tried: Sample) -> dict[str, Any]:
            found: dict[str, Any] = {}

            def evaluate() -> None:
                loss, size, logged = criterion(model, tried)
                found.update(logged, loss=loss, **{SAMPLE_SIZE: size})

            rehearsal.rehearse(evaluate, model, (), {})
            return found

        def changed(padded: Sample) -> set[str]:
            after = results(padded)
            names = {name for name in plain if rehearsal.compare([plain[name]], [after[name]], 0, 0) is None}
            counts = {
                name for name in names if type(plain[name]) is int and (plain[name], after[name]) == (2, 3)
            }
            self.row_counts |= counts
            return names - counts

        self.free = (False, False)
        if rehearsal.has_batch_norm(model):
            return ["Bucketing is off for this model: BatchNorm would count the padding."]
        plain = results(sample)
        reasons = {}
        for what, padded in (
            ("rows", self._add_rows(sample, 3)),
            ("lengths", self._lengthen(sample, length)),
        ):
            try:
                if names := changed(padded):
                    reasons[what] = f"padding would change {', '.join(sorted(filter(None, names)))}"
            except Exception as error:
                reasons[what] = f"the model or criterion fails on padding ({str(error)[:120]})"
        self.free = ("rows" not in reasons, "lengths" not in reasons)
        return [f"Bucketing leaves the batches' {what} alone: {reason}." for what, reason in reasons.items()]
