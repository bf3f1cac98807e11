"""Faults that give wrong results without a word, or make a run endless."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm

from xla_dash.frameworks.fairseq.compatibility import VERSIONS
from xla_dash.worker import xla
from xla_dash.worker.patching import patch

if TYPE_CHECKING:
    from xla_dash.worker.session import Session

TRAINER = "fairseq.trainer"


@patch("fairseq-loader", TRAINER, VERSIONS)
def load_in_step(session: Session, module: Any) -> None:
    """fairseq's XLA loader counts batches while a thread prefetches them: epochs and resumes skip data."""
    from fairseq.data.iterators import CountingIterator

    # fairseq's own workers and buffer still read ahead, below the counter that a checkpoint stores.
    def batches(source: Any) -> Iterator[Any]:
        for batch in source:
            torch_xla.sync()
            yield batch

    def loader(source: Any) -> Any:
        xm.rendezvous("tpu_data_loader")
        return CountingIterator(batches(source), start=getattr(source, "n", 0), total=len(source))

    session.patcher.set(module.utils, "tpu_data_loader", loader)

    @session.patcher.wrap(module.Trainer, "_prepare_sample")
    def prepare(original: Callable[..., Any], trainer: Any, sample: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer.tpu and isinstance(sample, dict):
            sample = xm.send_cpu_data_to_device(sample, trainer.device)
        return original(trainer, sample, *args, **kwargs)


@patch("fairseq-tied-weights", TRAINER, VERSIONS)
def tie_after_move(session: Session, module: Any) -> None:
    """With several replicas, the move to the device undoes --share-all-embeddings."""

    @session.patcher.wrap(module.models, "DistributedFairseqModel")
    def distribute(original: Callable[..., Any], args: Any, model: Any, *rest: Any, **kwargs: Any) -> Any:
        shared = module._catalog_shared_params(model)
        wrapped = original(args, model, *rest, **kwargs)
        for first, *others in shared:
            for path in others:
                module._set_module_by_path(model, path, module._get_module_by_path(model, first))
        return wrapped


def _host_copy(model: torch.nn.Module) -> torch.nn.Module:
    replacements: dict[int, Any] = {}
    for part in model.modules():
        for value in (*part.parameters(recurse=False), *part.buffers(recurse=False), *vars(part).values()):
            if isinstance(value, torch.Tensor) and xla.on_device(value):
                hosted = value.detach().cpu()
                hosted = hosted.float() if hosted.is_floating_point() else hosted
                is_weight = isinstance(value, torch.nn.Parameter)
                replacements[id(value)] = torch.nn.Parameter(hosted, False) if is_weight else hosted
    return copy.deepcopy(model, replacements)


@patch("fairseq-bleu-on-host", TRAINER, VERSIONS)
def generate_on_host(session: Session, module: Any) -> None:
    """--eval-bleu's beam search would compile for every token, so it runs on a CPU copy of the model."""
    from fairseq.sequence_generator import EnsembleModel
    from fairseq.tasks.translation import TranslationTask

    hosted: list[torch.nn.Module] = []

    @session.patcher.wrap(module.Trainer, "begin_valid_epoch")
    def begin(original: Callable[..., Any], trainer: Any, *args: Any) -> Any:
        wanted = trainer.tpu and hasattr(trainer.task, "sequence_generator")
        hosted[:] = [_host_copy(trainer.get_model()).eval()] if wanted else []
        return original(trainer, *args)

    @session.patcher.wrap(TranslationTask, "_inference_with_bleu")
    def score(original: Callable[..., Any], task: Any, generator: Any, sample: Any, model: Any) -> Any:
        if not hosted:
            return original(task, generator, sample, model)
        generator = copy.copy(generator)
        generator._modules = {**generator._modules, "model": EnsembleModel(hosted)}
        rows = sample["nsentences"]  # Bucketing's filler rows come after these.
        return original(
            task, generator, module.utils.apply_to_sample(lambda t: t.cpu()[:rows], sample), hosted[0]
        )


PATCHES = [load_in_step, tie_after_move, generate_on_host]
