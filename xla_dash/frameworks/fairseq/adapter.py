"""Where fairseq's batches, losses and validation metrics are."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from xla_dash.frameworks.fairseq.repairs import TRAINER
from xla_dash.frameworks.plain import watch_saving
from xla_dash.worker import batches
from xla_dash.worker.batches import Batch
from xla_dash.worker.values import Scalar, hold

if TYPE_CHECKING:
    from xla_dash.worker.session import Session

# fairseq logs its loss in bits.
_BITS = 1 / math.log(2)
_NOT_METRICS = ("wps", "wpb", "bsz", "num_updates", "best_")


def _inputs(sample: Any) -> dict[str, Any]:
    inputs: dict[str, Any] = sample.get("net_input", sample) if isinstance(sample, dict) else {}
    tokens_first = sorted(inputs, key=lambda name: (name != "src_tokens", "tokens" not in name))
    return {name: inputs[name] for name in tokens_first}


class _Update:
    """Follows one trainer. `Trainer.train_step` reports a loss only on log steps; its task has each one."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.batch = Batch()
        self._losses: list[Scalar] = []
        self._sizes: list[Scalar] = []

    def begin(self) -> None:
        self._losses, self._sizes = [], []

    def run(self, step: Callable[[], Any], model: torch.nn.Module, sample: Any) -> Any:
        def watched() -> Any:
            self._session.probe.batch_padded((), _inputs(sample))
            self._session.probe.tokens_counted(sample.get("ntokens") if isinstance(sample, dict) else None)
            return step()

        return self._session.call_model(watched, model, (), {}, self.batch)

    def add_loss(self, loss: Any, size: Any) -> None:
        try:
            self._losses.append(hold(loss))
            self._sizes.append(hold(size))
        except (TypeError, ValueError):
            self._session.note("This task's loss or sample size is not one number, so no loss is plotted.")
        else:
            self._session.probe.add_point("loss", self._losses, self._sizes, _BITS)


def _watch_trainer(session: Session, module: Any) -> None:
    update, wrap, probe = _Update(session), session.patcher.wrap, session.probe
    watch_saving(session, module.checkpoint_utils, "save_checkpoint")

    @wrap(module.Trainer, "__init__")
    def create(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)

        # On the instance, since tasks override both.
        @wrap(trainer.task, "train_step")
        def train(original: Callable[..., Any], sample: Any, *args: Any, **kwargs: Any) -> Any:
            loss, size, logged = update.run(
                lambda: original(sample, *args, **kwargs), trainer.get_model(), sample
            )
            probe.backward_called(None)
            if trainer.data_parallel_world_size == 1:
                update.add_loss(logged.get("loss", loss), size)
            return loss, size, logged

        @wrap(trainer.task, "valid_step")
        def validate(original: Callable[..., Any], sample: Any, *args: Any, **kwargs: Any) -> Any:
            return update.run(lambda: original(sample, *args, **kwargs), trainer.get_model(), sample)

    @wrap(module.Trainer, "train_step")
    def train_step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        update.begin()
        return original(*args, **kwargs)

    @wrap(module.Trainer, "_prepare_sample")
    def prepare(original: Callable[..., Any], trainer: Any, sample: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = original(trainer, sample, *args, **kwargs)
        update.batch = batches.describe((), _inputs(sample))
        return prepared

    @wrap(module.Trainer, "_aggregate_logging_outputs")
    def aggregate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        logged, sums = original(*args, **kwargs)
        # Replicas' batches differ in size, so only their sums give the loss of the whole update.
        if probe.activity == "training" and logged and "loss" in logged[0]:
            update.add_loss(logged[0]["loss"], sums[0])
        return logged, sums

    @wrap(module.Trainer, "load_checkpoint")
    def load(original: Callable[..., Any], trainer: Any, filename: str, *args: Any, **kwargs: Any) -> Any:
        state = original(trainer, filename, *args, **kwargs)
        if done := trainer.get_num_updates():
            session.note(
                f"Resumed from {filename} after update {done}, so step 1 here is update {done + 1}."
                " To start afresh, give another --save-dir."
            )
        return state

    @wrap(module.checkpoint_utils, "load_checkpoint")
    def start(original: Callable[..., Any], cfg: Any, trainer: Any, **kwargs: Any) -> Any:
        state, epochs = original(cfg, trainer, **kwargs)
        probe.log({"total_steps": _updates_left(trainer, epochs)})
        return state, epochs


def _updates_left(trainer: Any, epochs: Any) -> int | None:
    limits = trainer.cfg.optimization
    bounds: list[int] = [limits.max_update - trainer.get_num_updates()] if limits.max_update else []
    if limits.max_epoch:
        group = limits.update_freq[-1]
        whole_epochs = (limits.max_epoch - epochs.epoch + 1) * math.ceil(len(epochs) / group)
        bounds.append(whole_epochs - epochs.iterations_in_epoch // group)
    return min(bounds, default=None)


def _watch_validation(session: Session, module: Any) -> None:
    @session.patcher.wrap(module, "progress_bar")
    def make_bar(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        bar = original(*args, **kwargs)
        show = bar.print

        def print_and_log(stats: dict[str, Any], tag: str | None = None, step: int | None = None) -> None:
            if tag != "train":
                values = {name: v for name, v in stats.items() if isinstance(v, numbers.Real | torch.Tensor)}
                session.probe.log(
                    {f"{tag}_{n}": v for n, v in values.items() if not n.startswith(_NOT_METRICS)}
                )
            show(stats, tag=tag, step=step)

        bar.print = print_and_log
        return bar


ADAPTERS: list[tuple[str, Callable[[Session, Any], None]]] = [
    (TRAINER, _watch_trainer),
    ("fairseq.logging.progress_bar", _watch_validation),
    (
        "fairseq.data.iterators",
        lambda session, m: session.inquiry.loading.time(m.BufferedIterator, "__next__"),
    ),
]
