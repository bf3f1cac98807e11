"""torch-xla's collectives for CPU replicas, carried by gloo.

XLA's own CPU replicas are threads that each compile their own module and never meet. Here each replica
is a process with one XLA device, and a collective runs the pending graph, then reduces on the host.
"""

from __future__ import annotations

import datetime
import os
import pickle
import socket
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla._internal import rendezvous

from xla_dash.errors import XlaDashError

_OPERATIONS = {
    "sum": dist.ReduceOp.SUM,
    "mul": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "and": dist.ReduceOp.BAND,
    "or": dist.ReduceOp.BOR,
}


class _Collectives:
    def __init__(self, rank: int, size: int, store: dist.Store, address: str) -> None:
        self._rank = rank
        self._size = size
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=address)]
        # One rank may evaluate or compile for a long time while the others wait.
        options._timeout = datetime.timedelta(days=1)
        self._group = gloo(store, rank, size, options)

    def _to_host(self, tensors: list[torch.Tensor], groups: list[list[int]] | None) -> list[torch.Tensor]:
        if groups and len(groups[0]) != self._size:
            raise XlaDashError("CPU replicas have no collectives over subgroups. Run with --nprocs 1.")
        # Everything pending, not only these tensors: the rest of the step would repeat the work.
        torch_xla._XLAC._xla_sync_live_tensors(torch_xla._XLAC._xla_get_default_device(), [], False)
        return [tensor.detach().to("cpu", copy=True) for tensor in tensors]

    def _gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self._size)]
        self._group.allgather([parts], [tensor]).wait()
        return parts

    def all_reduce(
        self, reduce_type: str, inputs: Any, scale: float = 1.0, groups: Any = None, pin_layout: bool = True
    ) -> Any:
        single = isinstance(inputs, torch.Tensor)
        tensors = [inputs] if single else list(inputs)
        hosted = [tensor.contiguous() for tensor in self._to_host(tensors, groups)]
        options = dist.AllreduceOptions()
        options.reduceOp = _OPERATIONS[reduce_type]  # type: ignore[assignment]
        for work in [self._group.allreduce([tensor], options) for tensor in hosted]:
            work.wait()
        if scale != 1.0:
            hosted = [(tensor * scale).to(tensor.dtype) for tensor in hosted]
        if single:
            return hosted[0].to(inputs.device)
        with torch.no_grad():
            for tensor, reduced in zip(tensors, hosted, strict=True):
                tensor.copy_(reduced.to(tensor.device))
        return inputs

    def all_gather(
        self, value: Any, dim: int = 0, groups: Any = None, output: Any = None, *_: Any, **__: Any
    ) -> Any:
        if isinstance(value, list):
            outputs = output or [None] * len(value)
            return [self.all_gather(one, dim, groups, out) for one, out in zip(value, outputs, strict=True)]
        [hosted] = self._to_host([value], groups)
        gathered = torch.cat(self._gather(torch.atleast_1d(hosted).contiguous()), dim).to(value.device)
        return gathered if output is None else output.copy_(gathered)

    def rendezvous(self, payload: bytes = b"", ordinals: Any = None, tag: str | None = None) -> list[bytes]:
        torch_xla.sync()
        data = pickle.dumps(payload)
        longest = int(max(self._gather(torch.tensor([len(data)]))))
        padded = torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8)
        return [pickle.loads(part.numpy().tobytes()) for part in self._gather(padded)]


def _refuse(*_: Any, **__: Any) -> None:
    # The real ones would see a world of one device and return wrong values.
    raise XlaDashError(
        "CPU replicas have all_reduce, all_gather, broadcast and rendezvous only. Run with --nprocs 1."
    )


def join_forks(rank: int, size: int, scratch: Path) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    _join(dist.FileStore(str(scratch / "rendezvous"), size), rank, size, "127.0.0.1")


def join_torchrun() -> None:
    store, rank, size = next(dist.rendezvous("env://"))
    # The address by which this host reaches the first one. A datagram socket sends nothing to connect.
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
        _join(store, rank, size, route.getsockname()[0])


def _join(store: dist.Store, rank: int, size: int, address: str) -> None:
    """Make this process replica `rank` of `size`, for the rest of its life."""
    os.environ["CPU_NUM_DEVICES"] = "1"
    collectives = _Collectives(rank, size, dist.PrefixStore("collectives", store), address)
    # Spares init_process_group("xla", init_method="xla://") a TCP store on every interface.
    rendezvous._store = dist.PrefixStore("torch", store)
    xr._WORLD_SIZE, xr._ORDINAL = size, rank
    local_rank, local_size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    xr.process_index, xr.local_ordinal = lambda: rank, lambda: local_rank
    xr.global_device_count = xr.process_count = lambda: size
    xr.local_process_count = lambda: local_size
    xm.all_reduce = collectives.all_reduce
    xm.all_gather = collectives.all_gather
    xm.xla_rendezvous = collectives.rendezvous
    xm.reduce_scatter = xm.all_to_all = xm.collective_permute = xm.send = xm.recv = _refuse
