"""The seam to torch-xla's runtime. Nothing that the probe calls here compiles or executes a graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import torch
import torch_xla
from torch.utils.weak import WeakIdKeyDictionary

from xla_dash.worker.patching import Patcher

_runtime = torch_xla._XLAC
_counter = _runtime._xla_counter_value
_SMALL = 2**20
_uploads = WeakIdKeyDictionary()
_own_reads = 0
SCALAR_READ = "aten::_local_scalar_dense"


def is_started() -> bool:
    return bool(_runtime._xla_runtime_is_initialized())


def on_device(tensor: Any) -> bool:
    return bool(tensor.is_xla)


def pending(tensors: list[torch.Tensor]) -> list[bool]:
    """For each tensor, whether reading it would run a graph."""
    return list(_runtime._check_tensor_need_materialization(tensors))


def is_spmd() -> bool:
    """Reading a tensor that SPMD has sharded runs a graph."""
    return bool(torch_xla.runtime.is_spmd())


def to_host(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    global _own_reads
    _own_reads += bool(tensors)
    return list(_runtime._xla_get_cpu_tensors(tensors)) if tensors else []


def host_reads() -> int:
    """Transfers from the device, apart from our own. It costs as much as a hundred counters."""
    return _metric("TransferFromDeviceTime")[0] - _own_reads


def busy_seconds() -> float:
    """Time spent running graphs. It costs as much as a hundred counters."""
    return (_metric("ExecuteTime")[1] + _metric("ExecuteReplicatedTime")[1]) / 1e9


def graphs_launched() -> tuple[int, int]:
    """Those that had to be compiled, and those that did not."""
    return _counter("UncachedCompile") or 0, _counter("CachedCompile") or 0


def fallbacks() -> dict[str, int]:
    """How often each operator ran on the host. SCALAR_READ is among them."""
    return {name: _counter(name) for name in _runtime._get_executed_fallback_ops()}


def _metric(name: str) -> tuple[int, float, Any]:
    """Its number of samples, their total, and the latest of them."""
    return _runtime._xla_metric_data(name) or (0, 0.0, ())


def remember_uploads(patcher: Patcher) -> None:
    """Keep a host copy of the small tensors that a device loader sends, for `host_copy`."""

    @patcher.wrap(_runtime, "_xla_tensors_from_aten")
    def upload(original: Callable[..., Any], tensors: list[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        uploaded = original(tensors, *args, **kwargs)
        for source, copy in zip(tensors, uploaded, strict=True):
            if source.numel() <= _SMALL and not source.requires_grad:
                _uploads[copy] = source.clone()
        return uploaded


def as_input(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`to` makes a scalar 0 or 1 a constant of the graph, which then compiles again."""
    if device.type != "xla":
        return tensor.to(device)
    [sent] = _runtime._xla_tensors_from_aten([tensor], [str(device)])
    return cast(torch.Tensor, sent)


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Reading an input back from the device would wait for the step before it to end."""
    remembered: torch.Tensor | None = _uploads.get(tensor)
    if remembered is not None and not tensor.is_inference() and tensor._version == 0:
        return remembered
    compute([tensor])
    return tensor.cpu()


def wait_for_device() -> None:
    if is_started():
        _runtime._xla_wait_device_ops(devices=[])


def compute(tensors: list[torch.Tensor]) -> None:
    """Run the graph of just these tensors, and keep their values on the device."""
    if any(pending(tensors)):
        _runtime._xla_sync_multi(tensors, devices=[], wait=True)


def compute_everything() -> None:
    """Run all that is pending, without the closures and reseeding of a step boundary."""
    _runtime._xla_sync_live_tensors(_runtime._xla_get_default_device(), [], False)


def after_step_boundary(patcher: Patcher, callback: Callable[[], None]) -> None:
    # Every spelling (sync, mark_step, a device loader, torch_xla.step) ends up here.
    @patcher.wrap(_runtime, "_xla_step_marker")
    def _(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        callback()


class Counters:
    """Compiles and executions since this object was made."""

    def __init__(self) -> None:
        self._executions_offset = self._hits_offset = 0
        self._executions_offset, self._hits_offset = -self.executions(), -self.cache_hits()
        self._begun = _counter("UncachedCompile")
        self._reported = _metric("CompileTime")[0]

    def cache_hits(self) -> int:
        """Graphs that came from the persistent cache, in place of a compile."""
        return self._hits_offset + (_counter("PersistentCacheHit") or 0)

    def executions(self) -> int:
        return (
            self._executions_offset
            + (_counter("ExecuteComputation") or 0)
            + (_counter("ExecuteReplicated") or 0)
        )

    def compile_begun(self) -> bool:
        """The cheap test: the metric behind `finished_compiles` costs a hundred times more to read."""
        return bool(_counter("UncachedCompile") != self._begun)

    def finished_compiles(self, idle: bool) -> list[tuple[float, float]]:
        """New compiles, as (wall time at the end, seconds). `idle` promises that none is under way."""
        begun = _counter("UncachedCompile")
        count, _, samples = _metric("CompileTime")
        new, self._reported = count - self._reported, count
        if idle or (begun or 0) - (self._begun or 0) <= new:
            self._begun = begun
        else:
            self._begun = (self._begun or 0) + new
        return [(ended, nanoseconds / 1e9) for ended, nanoseconds in samples[-new:]] if new > 0 else []

    def survive_clearing(self, patcher: Patcher, before: Callable[[], None]) -> None:
        """Scripts call `met.clear_all()` to print per-epoch reports."""

        def clear(original: Callable[[], None]) -> None:
            before()
            executions, hits = self.executions(), self.cache_hits()
            original()
            self._executions_offset += executions - self.executions()
            self._hits_offset += hits - self.cache_hits()
            self._begun = _counter("UncachedCompile")
            self._reported = _metric("CompileTime")[0]

        patcher.wrap(_runtime, "_clear_xla_counters")(clear)
        patcher.wrap(_runtime, "_clear_xla_metrics")(clear)
