"""transformers and Accelerate. Their steps and losses are a plain loop's; this adds the rest."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Sized
from typing import TYPE_CHECKING, Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from xla_dash.frameworks.plain import watch_saving
from xla_dash.worker import checkpoints, xla
from xla_dash.worker.bucketing.graphs import is_bucketing
from xla_dash.worker.patching import bind, patch
from xla_dash.worker.replicas import is_replicated

if TYPE_CHECKING:
    from xla_dash.worker.session import Session

_TRAINER = "transformers.trainer"
_TIMINGS = ("_runtime", "_per_second", "_time")


def _watch_trainer(session: Session, module: Any) -> None:
    watch_saving(session, module.Trainer, "_save_checkpoint")
    watch_saving(session, module.Trainer, "save_model")

    @session.patcher.wrap(module.CallbackHandler, "on_train_begin")
    def begin(
        original: Callable[..., Any], handler: Any, args: Any, state: Any, *rest: Any, **kwargs: Any
    ) -> Any:
        session.probe.log({"total_steps": session.probe.updates + state.max_steps - state.global_step})
        return original(handler, args, state, *rest, **kwargs)

    @session.patcher.wrap(module.CallbackHandler, "on_evaluate")
    def evaluated(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        reported = bind(original, args, kwargs).arguments["metrics"] or {}
        session.probe.log(
            {
                name: value
                for name, value in reported.items()
                if isinstance(value, numbers.Real) and name != "epoch" and not name.endswith(_TIMINGS)
            }
        )
        return original(*args, **kwargs)


@patch("trainer-own-checkpoints", _TRAINER, when=lambda session: session.job.own_checkpoints)
def divert_trainer_output(session: Session, module: Any) -> None:
    """A trial or a rerun gets a checkpoint folder of its own, so that it overwrites and rotates out none."""

    @session.patcher.wrap(module.Trainer, "train")
    def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        call = bind(original, (trainer, *args), kwargs)
        if call.arguments["resume_from_checkpoint"] is True:
            call.arguments["resume_from_checkpoint"] = (
                module.get_last_checkpoint(trainer.args.output_dir) or True
            )
        _divert_output_dir(session, trainer)
        return original(*call.args, **call.kwargs)

    checkpoints.divert_argument(session, module.Trainer, "save_model", "output_dir")


def _divert_output_dir(session: Session, trainer: Any) -> None:
    session.patcher.set(trainer.args, "output_dir", checkpoints.divert(session, trainer.args.output_dir))
    session.patcher.set(trainer.args, "push_to_hub", False)


@patch("trainer-precompile", _TRAINER, when=lambda session: session.settings.precompile)
def skip_dummy_results(session: Session, module: Any) -> None:
    """While precompiling, graphs return zeros: the Trainer saves nothing, and computes no metrics."""
    for method in ("_save_checkpoint", "save_model", "_load_best_model"):
        session.patcher.set(module.Trainer, method, lambda *_, **__: None)

    @session.patcher.wrap(module.Trainer, "evaluation_loop")
    def evaluate(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        trainer.compute_metrics = None
        return original(trainer, *args, **kwargs)


@patch("no-hub-kernels", "transformers.modeling_utils", ">=5")
def disable_hub_kernels(session: Session, modeling: Any) -> None:
    """from_pretrained switches on Hub kernels, after which model.train() rejects the XLA device."""

    @session.patcher.wrap(modeling.PreTrainedModel, "set_use_kernels")
    def use_kernels(original: Callable[..., None], model: Any, *_: Any, **__: Any) -> None:
        original(model, False)


class _UseDetector(TorchFunctionMode):
    """Sees whether a tensor takes part in a computation."""

    def __init__(self, watched: torch.Tensor, session: Session) -> None:
        super().__init__()
        self._session = session
        self._watched = watched
        self.used = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor | float) and not self._session.rehearsing:
            self.used = self.used or any(leaf is self._watched for leaf in tree_leaves((args, kwargs)))
        return result


@patch("trainer-loss-scale", _TRAINER, ">=4.46", when=is_replicated)
def undo_loss_scaling(session: Session, module: Any) -> None:
    """The Trainer multiplies the loss by the number of replicas even if the model has already averaged it."""
    averages_itself: dict[type, bool] = {}

    @session.patcher.wrap(module.Trainer, "compute_loss")
    def compute_loss(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        count = kwargs.get("num_items_in_batch")
        scaled = trainer.args.average_tokens_across_devices and (
            trainer.model_accepts_loss_kwargs or trainer.compute_loss_func
        )
        if not scaled or not isinstance(count, torch.Tensor):
            return original(trainer, *args, **kwargs)
        kind = type(trainer.model)
        if kind in averages_itself:
            result = original(trainer, *args, **kwargs)
        else:
            # The scaling is right only for a loss that divides by the count over all replicas.
            with _UseDetector(count, session) as detector:
                result = original(trainer, *args, **kwargs)
            averages_itself[kind] = not detector.used
        if not averages_itself[kind]:
            return result
        replicas = trainer.accelerator.num_processes
        return (result[0] / replicas, *result[1:]) if isinstance(result, tuple) else result / replicas


@patch("trainer-one-rank-gathers", _TRAINER, ">=4.46", when=is_replicated)
def gather_on_one_rank(session: Session, module: Any) -> None:
    """To save a model, the Trainer copies all of it to the host in every replica, though only one writes."""
    standing_by = False

    @session.patcher.wrap(xm, "_maybe_convert_to_cpu")
    def gather(original: Callable[..., Any], data: Any, convert: bool = True) -> Any:
        return original(data, convert and not standing_by)  # Either way it runs the same graph.

    @session.patcher.wrap(module.PreTrainedModel, "save_pretrained")
    def write(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return None if standing_by else original(*args, **kwargs)

    @session.patcher.wrap(module.Trainer, "save_model")
    def save(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal standing_by
        is_whole = isinstance(trainer.model, module.PreTrainedModel) and not trainer.args.fsdp
        standing_by = is_whole and not trainer.args.should_save
        try:
            return original(trainer, *args, **kwargs)
        finally:
            standing_by = False


class _ReadingPosition:
    """What Accelerate asks of the loader that is being read."""

    def __init__(self, remainder: int) -> None:
        self.remainder = remainder
        self.end_of_dataloader = False


@patch("accelerate-last-batch", "accelerate.data_loader", ">=1.0", when=is_replicated)
def track_last_batch(session: Session, module: Any) -> None:
    """Accelerate takes the prefetcher's position for the loop's, so evaluation counts some samples twice."""

    def batches(source: Any, loader: Any, position: _ReadingPosition) -> Iterator[Any]:
        loader.gradient_state._add_dataloader(position)
        try:
            for number, batch in enumerate(source, start=1):
                position.end_of_dataloader = number == len(loader)
                yield batch
        finally:
            if position in loader.gradient_state.dataloader_references:
                loader.gradient_state._remove_dataloader(position)

    @session.patcher.wrap(module.MpDeviceLoaderWrapper, "__iter__")
    def iterate(original: Callable[[Any], Any], wrapper: Any) -> Any:
        loader = wrapper.dataloader
        if not isinstance(loader.dataset, Sized) or not isinstance(loader, module.DataLoaderShard):
            return original(wrapper)
        # The class's methods work out the remainder; the prefetcher's own calls must then do nothing.
        type(loader).begin(loader)
        type(loader).end(loader)
        loader.begin = loader.end = lambda: None
        return batches(original(wrapper), loader, _ReadingPosition(loader.remainder))


@patch("trainer-bucketing", _TRAINER, ">=4.57", when=is_bucketing)
def bucket_trainer(session: Session, module: Any) -> None:
    """The Trainer's label counts, label smoothing and evaluation results would each compile once a shape."""
    trainer_class = module.Trainer

    @session.patcher.wrap(trainer_class, "_get_num_items_in_batch")
    def count(original: Callable[..., Any], trainer: Any, batches: list[Any], device: Any) -> Any:
        hosted = [
            {n: xla.host_copy(v) if "labels" in n and torch.is_tensor(v) else v for n, v in batch.items()}
            for batch in batches
        ]
        if is_replicated(session):  # They sum their counts on the device.
            return original(trainer, hosted, device)
        total = original(trainer, hosted, torch.device("cpu"))
        return xla.as_input(total, device) if isinstance(total, torch.Tensor) else total

    @session.patcher.wrap(trainer_class, "compute_loss")
    def compute_loss(
        original: Callable[..., Any], trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if trainer.label_smoother is None or session.inside:
            return original(trainer, model, inputs, *args, **kwargs)
        # The smoothed loss is computed outside the model, so the padding must reach that far.
        return session.call_model(
            lambda **padded: original(trainer, model, padded, *args, **kwargs), model, (), dict(inputs)
        )

    if not is_replicated(session):  # Replicas gather their results on the device.

        @session.patcher.wrap(trainer_class, "prediction_step")
        def predict(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
            results = original(trainer, *args, **kwargs)
            if trainer.preprocess_logits_for_metrics or trainer.args.batch_eval_metrics:
                return results  # The user's code may mix them with device tensors.
            return _to_host(results)


@patch("trainer-micro-batches", _TRAINER, ">=4.46", when=is_bucketing)
def end_micro_batches(session: Session, module: Any) -> None:
    """The Trainer puts all of an update's micro-batches in one graph: one for each mix of their shapes."""

    @session.patcher.wrap(module.Trainer, "training_step")
    def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        loss = original(trainer, *args, **kwargs)
        if not trainer.accelerator.sync_gradients:
            torch_xla.sync()
        return loss


def _to_host(value: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), value)


def _always_build_mask(session: Session, owner: object, function: str) -> None:
    @session.patcher.wrap(owner, function)
    def may_skip(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        mask = args[0] if args else kwargs.get("padding_mask", kwargs.get("attention_mask"))
        return False if mask is not None and xla.on_device(mask) else original(*args, **kwargs)


@patch("no-mask-read", "transformers.masking_utils", ">=4.57", when=is_bucketing)
def skip_mask_reads(session: Session, masking: Any) -> None:
    """Attention reads its mask on the host to see if it is all ones, which cuts each step's graph in two."""
    for function in ("_ignore_causal_mask_sdpa", "_ignore_bidirectional_mask_sdpa"):
        if hasattr(masking, function):
            _always_build_mask(session, masking, function)


@patch("no-mask-read-4", "transformers.modeling_attn_mask_utils", ">=4.57,<5", when=is_bucketing)
def skip_older_mask_reads(session: Session, masks: Any) -> None:
    """The same read of the attention mask, in the helpers that transformers 4 uses for BERT and GPT-2."""
    _always_build_mask(session, masks.AttentionMaskConverter, "_ignore_causal_mask_sdpa")
    session.patcher.replace_code(
        masks._prepare_4d_attention_mask_for_sdpa, by=masks._prepare_4d_attention_mask
    )


ADAPTERS: list[tuple[str, Callable[[Session, Any], None]]] = [
    (_TRAINER, _watch_trainer),
    (
        "transformers.modeling_utils",
        lambda session, m: watch_saving(session, m.PreTrainedModel, "save_pretrained"),
    ),
    ("accelerate.accelerator", lambda session, m: watch_saving(session, m.Accelerator, "save_state")),
]
PATCHES = [
    divert_trainer_output,
    skip_dummy_results,
    disable_hub_kernels,
    undo_loss_scaling,
    gather_on_one_rank,
    track_last_batch,
    bucket_trainer,
    end_micro_batches,
    skip_mask_reads,
    skip_older_mask_reads,
]
