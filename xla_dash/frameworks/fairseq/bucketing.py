"""Holds a fairseq run to a few graphs: planned shapes, and no host read in an update."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from xla_dash.frameworks.fairseq.compatibility import VERSIONS
from xla_dash.frameworks.fairseq.padding import SAMPLE_SIZE, Padder, is_text_sample
from xla_dash.frameworks.fairseq.repairs import TRAINER
from xla_dash.worker import xla
from xla_dash.worker.bucketing import adam, gradients, prebuilt
from xla_dash.worker.bucketing.graphs import is_bucketing
from xla_dash.worker.bucketing.planner import Planner
from xla_dash.worker.patching import patch

if TYPE_CHECKING:
    from xla_dash.worker.session import Session

# Of a larger epoch we size an even sample. The planner opens a bucket for any batch that it missed.
_MOST_BATCHES_SIZED = 2000


def _batch_sizes(epochs: Any) -> list[tuple[int, int]]:
    batches, dataset = epochs.frozen_batches, epochs.dataset
    chosen = np.unique(np.linspace(0, len(batches) - 1, _MOST_BATCHES_SIZED).astype(int))
    return [(len(batches[i]), max(int(dataset.num_tokens(row)) for row in batches[i])) for i in chosen]


def _new_padder(trainer: Any, utils: Any, planner: Planner) -> Padder:
    task, settings = trainer.task, trainer.cfg.task
    limits = tree_leaves((task.max_positions(), trainer.get_model().max_positions()))
    return Padder(
        pad_token=task.source_dictionary.pad(),
        left_source=bool(utils.eval_bool(str(getattr(settings, "left_pad_source", False)))),
        left_target=bool(utils.eval_bool(str(getattr(settings, "left_pad_target", False)))),
        longest=int(min((limit for limit in limits if limit), default=1e9)),
        planner=planner,
    )


class _Buckets:
    def __init__(self, session: Session, utils: Any) -> None:
        self._session, self._utils = session, utils
        self._padders: dict[bool, Padder] = {}
        self._true_counts: dict[str, int] = {}

    def plan_for(self, trainer: Any, epochs: Any, training: bool) -> None:
        from fairseq.tasks import FairseqTask

        task = trainer.task
        if training in self._padders or not trainer.tpu:
            return
        # A task with a step of its own may do anything with a sample, and we rehearse only the criterion.
        if type(task).train_step is not FairseqTask.train_step or not is_text_sample(epochs.first_batch):
            self._session.note(f"Bucketing cannot pad the samples of {type(task).__name__}.")
            return
        assert self._session.bucketer
        planner = self._session.bucketer.new_planner(training)
        planner.expect(_batch_sizes(epochs), len(epochs))
        self._padders[training] = _new_padder(trainer, self._utils, planner)

    def pad(self, trainer: Any, sample: Any) -> Any:
        self._true_counts = {}
        padder = self._padders.get(trainer.model.training)
        if padder is None or not is_text_sample(sample):
            return sample
        if padder.free is None:
            self._rehearse(padder, trainer, sample)
        self._true_counts = dict.fromkeys(padder.row_counts, len(sample["target"]))
        return padder.pad(sample)

    def _rehearse(self, padder: Padder, trainer: Any, sample: Any) -> None:
        session = self._session
        session.inside = session.rehearsing = True
        try:
            reasons = padder.rehearse(sample, trainer.get_model(), trainer.get_criterion())
        except Exception as error:
            reasons = [
                f"Bucketing is off: the model could not be tried out on the host ({str(error)[:120]})."
            ]
        finally:
            session.inside = session.rehearsing = False
        for reason in reasons:
            session.note(reason)

    def correct(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Take the filler rows out of what the criterion counted."""
        loss, size, logged = step(*args, **kwargs)
        counts = self._true_counts
        return loss, counts.get(SAMPLE_SIZE, size), {name: counts.get(name, v) for name, v in logged.items()}


@patch("fairseq-buckets", TRAINER, VERSIONS, when=is_bucketing)
def pad_samples(session: Session, module: Any) -> None:
    """Samples are padded, in length and in rows, to shapes planned from the data."""
    buckets, wrap = _Buckets(session, module.utils), session.patcher.wrap

    def plan_after(method: str, training: bool) -> None:
        @wrap(module.Trainer, method)
        def iterate(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
            epochs = original(trainer, *args, **kwargs)
            buckets.plan_for(trainer, epochs, training)
            return epochs

    plan_after("get_train_iterator", training=True)
    plan_after("get_valid_iterator", training=False)

    @wrap(module.Trainer, "__init__")
    def create(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        wrap(trainer.task, "train_step")(buckets.correct)
        wrap(trainer.task, "valid_step")(buckets.correct)

    @wrap(module.Trainer, "_prepare_sample")
    def prepare(original: Callable[..., Any], trainer: Any, sample: Any, *args: Any, **kwargs: Any) -> Any:
        return original(trainer, buckets.pad(trainer, sample), *args, **kwargs)


class _SampleSize(torch.Tensor):
    """Makes `n / (sample_size or 1.0)` a computation on the device."""

    def __bool__(self) -> bool:
        return True

    def __rtruediv__(self, numerator: Any) -> torch.Tensor:
        size = self.as_subclass(torch.Tensor)
        quotient: torch.Tensor = numerator / torch.where(size == 0, torch.ones_like(size), size)
        return quotient


def _unread(size: Any) -> Any:
    return size.as_subclass(_SampleSize) if isinstance(size, torch.Tensor) and xla.on_device(size) else size


@patch("fairseq-no-size-read", TRAINER, VERSIONS, when=is_bucketing)
def divide_on_device(session: Session, module: Any) -> None:
    """`sample_size or 1.0` reads a tensor on the host, which cuts each update's graph in two."""

    @session.patcher.wrap(module.Trainer, "__init__")
    def create(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        if trainer.data_parallel_world_size > 1:

            @session.patcher.wrap(trainer, "_aggregate_logging_outputs")
            def aggregate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
                logged, (size, *others) = original(*args, **kwargs)
                return logged, (_unread(size), *others)
        else:

            @session.patcher.wrap(trainer.task, "train_step")
            def train(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
                loss, size, logged = original(*args, **kwargs)
                return loss, _unread(size), logged


@patch("fairseq-no-mask-read", TRAINER, VERSIONS, when=is_bucketing)
def always_mask(session: Session, module: Any) -> None:
    """The decoder asks on the host whether its batch has any padding, which cuts each graph in two."""
    from fairseq.models.transformer import TransformerDecoderBase

    @session.patcher.wrap(TransformerDecoderBase, "__init__")
    def create(original: Callable[..., None], decoder: Any, *args: Any, **kwargs: Any) -> None:
        original(decoder, *args, **kwargs)
        # The decoder's own copy of this setting does nothing but skip that test. Its layers keep theirs.
        decoder.cross_self_attention = True


@patch("fairseq-future-mask", TRAINER, VERSIONS, when=is_bucketing)
def keep_mask_per_length(session: Session, module: Any) -> None:
    """The decoder slices one cached mask, so every shorter shape recompiles when a longer one grows it."""
    from fairseq.models.transformer import TransformerDecoderBase

    masks: dict[tuple[int, torch.dtype, torch.device], torch.Tensor] = {}

    @session.patcher.wrap(TransformerDecoderBase, "buffered_future_mask")
    def future_mask(
        original: Callable[..., torch.Tensor], decoder: Any, tensor: torch.Tensor
    ) -> torch.Tensor:
        key = (tensor.size(0), tensor.dtype, tensor.device)
        decoder._future_mask = masks.get(key, torch.empty(0))
        mask = original(decoder, tensor)
        masks[key] = decoder._future_mask
        return mask


@patch("fairseq-log-on-host", TRAINER, VERSIONS, when=is_bucketing)
def log_on_host(session: Session, module: Any) -> None:
    """Log steps do arithmetic on the gradient norm, each bit of which is a graph of its own."""

    @session.patcher.wrap(module.Trainer, "_reduce_and_log_stats")
    def log(original: Callable[..., Any], trainer: Any, logged: Any, size: Any, grad_norm: Any = None) -> Any:
        return original(trainer, logged, size, grad_norm.cpu() if torch.is_tensor(grad_norm) else grad_norm)


@patch("fairseq-one-op-adam", TRAINER, VERSIONS, when=is_bucketing)
def fuse_adam(session: Session, module: Any) -> None:
    """Tracing Adam's update takes a quarter of a small model's step, and recompiles when the rate is 0."""
    from fairseq.optim.adam import Adam

    @session.patcher.wrap(Adam, "step")
    def step(original: Callable[..., Any], optimizer: Any, closure: Any = None) -> Any:
        pairs = [
            (group, w) for group in optimizer.param_groups for w in group["params"] if w.grad is not None
        ]
        states = [optimizer.state.get(weight) for _, weight in pairs]
        if closure or any(group.get("amsgrad") for group, _ in pairs) or not all(states):
            return original(optimizer, closure)
        if not prebuilt.takes([*(weight for _, weight in pairs), *(state["exp_avg"] for state in states)]):
            return original(optimizer, closure)
        weights = []
        for (group, weight), state in zip(pairs, states, strict=True):
            state["step"] += 1
            (beta1, beta2), lr = group["betas"], group["lr"]
            size = lr * math.sqrt(1 - beta2 ** state["step"]) / (1 - beta1 ** state["step"])
            rates = adam.Rates(
                1 - lr * group["weight_decay"], 0, 1 - beta1, beta2, 1 - beta2, 1, group["eps"], size
            )
            weights.append((weight, weight.grad, state["exp_avg"], state["exp_avg_sq"], rates))
        return adam.update(weights)


@patch("fairseq-one-op-clipping", TRAINER, VERSIONS, when=is_bucketing)
def fuse_clipping(session: Session, module: Any) -> None:
    """Scaling and clipping gradients traces several operations for every weight."""
    from fairseq.optim import FairseqOptimizer

    @session.patcher.wrap(FairseqOptimizer, "multiply_grads")
    def multiply(original: Callable[..., None], optimizer: Any, c: Any) -> None:
        found = gradients.of(optimizer.params)
        if found and torch.is_tensor(c) and prebuilt.takes([*found, c]):
            return gradients.scale(found, c)
        return original(optimizer, c)

    @session.patcher.wrap(module.utils, "clip_grad_norm_")
    def clip(original: Callable[..., Any], params: Any, max_norm: Any, aggregate_norm_fn: Any = None) -> Any:
        weights = gradients.listed(params)
        found = gradients.of(weights)
        if aggregate_norm_fn or any(hasattr(w, "expert") for w in weights) or not prebuilt.takes(found):
            return original(weights, max_norm, aggregate_norm_fn)
        total = gradients.norm(found)
        if max_norm > 0:
            gradients.limit(found, max_norm, total)
        return total


PATCHES = [
    fuse_adam,
    fuse_clipping,
    pad_samples,
    divide_on_device,
    always_mask,
    keep_mask_per_length,
    log_on_host,
]
