"""Makes sure that several processes train one model."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch_xla.core.xla_model as xm

from xla_dash.errors import XlaDashError
from xla_dash.worker import xla
from xla_dash.worker.patching import patch

if TYPE_CHECKING:
    from xla_dash.worker.session import Session

# Set by torch-xla's FSDP and by Neuron's tensor parallelism on weights that differ by rank on purpose.
_SHARD_MARKS = ("_is_sharded", "tensor_model_parallel")

_LARGE = 2**18

_UNRELATED_COPIES = """\
With --nprocs {nprocs}, this loop would train {nprocs} unrelated copies: it never averages their gradients.
Run with --nprocs 1, or add these lines:

    import torch_xla.core.xla_model as xm
    import torch_xla.runtime as xr

    # Give each replica its share of the data:
    sampler = torch.utils.data.DistributedSampler(dataset, xr.world_size(), xr.global_ordinal())
    loader = torch.utils.data.DataLoader(dataset, batch_size=..., sampler=sampler)

    # In place of optimizer.step():
    xm.optimizer_step(optimizer)"""


def is_replicated(session: Session) -> bool:
    return session.job.is_replicated


@torch.no_grad()
def _unequal(weights: list[torch.nn.Parameter]) -> list[torch.nn.Parameter]:
    """A broadcast needs room for a second copy, which a large pretrained weight can do without."""
    large = [weight for weight in weights if weight.numel() >= _LARGE and weight.dim() == 2]
    if not large:
        return weights
    xla.compute_everything()
    # A sum for each row: in one over all, a few new rows of an embedding would be rounded away.
    sums = [weight.sum(-1, dtype=torch.float32).flatten() for weight in large]
    by_rank = xm.all_gather(torch.cat(sums).unsqueeze(0)).cpu()
    agrees = [bool(rows.all()) for rows in (by_rank == by_rank[0]).all(0).split([len(s) for s in sums])]
    equal = {id(weight) for weight, is_equal in zip(large, agrees, strict=True) if is_equal}
    return [weight for weight in weights if id(weight) not in equal]


@patch("same-initial-weights", "torch", when=is_replicated)
def broadcast_weights(session: Session, _: Any) -> None:
    """Replicas start from rank 0's weights. torch-xla leaves each with its own random ones."""
    aligned: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()

    def align(model: torch.nn.Module) -> None:
        if model in aligned or (session.probe.updates and not model.training):
            return  # Evaluation may happen on one rank alone, where a collective would hang.
        aligned.update(model.modules())
        weights = [parameter for parameter in model.parameters() if xla.on_device(parameter)]
        is_sharded = any(getattr(weight, mark, False) for weight in weights for mark in _SHARD_MARKS)
        if not is_sharded and (unequal := _unequal(weights)):
            xm.collective_broadcast(unequal)
            xla.compute_everything()

    session.before_training_call.append(align)


@patch("refuse-unrelated-replicas", "torch", when=is_replicated)
def require_averaging(session: Session, _: Any) -> None:
    """A loop that never averages its gradients is refused before its first update."""
    reduced = False

    def reduce(original: Callable[..., Any], reduce_type: str, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal reduced
        # A lone scalar is a loss or a metric, averaged for the log.
        reduced = reduced or sum(t.numel() for t in ([inputs] if torch.is_tensor(inputs) else inputs)) > 1
        return original(reduce_type, inputs, *args, **kwargs)

    session.patcher.wrap(xm, "all_reduce")(reduce)
    session.patcher.wrap(xm, "reduce_scatter")(reduce)

    def forget_earlier_collectives(model: torch.nn.Module) -> None:
        nonlocal reduced
        reduced = False

    def check(*_: Any) -> None:
        if not reduced and session.probe.updates == 0:
            raise XlaDashError(_UNRELATED_COPIES.format(nprocs=session.job.nprocs))

    session.before_training_call.append(forget_earlier_collectives)
    session.patcher.update_hook(check)


PATCHES = [broadcast_weights, require_averaging]
