"""What fairseq needs in order to run at all on today's Python, numpy, torch and torch-xla."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import logging
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil
import torch
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

from xla_dash.worker.patching import patch

if TYPE_CHECKING:
    from xla_dash.worker.session import Session

VERSIONS = ">=0.12,<1.1"


@patch("fairseq-dataclasses", "fairseq", before_import=True)
def allow_mutable_defaults(session: Session, _: Any) -> None:
    """Python 3.11 rejects fairseq's configs as dataclass defaults, unless they are hashable."""
    original: Any = dataclasses.dataclass

    def dataclass(cls: Any = None, /, **options: Any) -> Any:
        if cls is None:
            return lambda later: dataclass(later, **options)
        made = original(cls, **options)
        if made.__hash__ is None and made.__module__.startswith("fairseq"):
            made.__hash__ = object.__hash__
        return made

    dataclass.__kwdefaults__ = original.__kwdefaults__  # torch reads them.
    session.patcher.set(dataclasses, "dataclass", dataclass)
    session.patcher.when_imported("fairseq", lambda _: setattr(dataclasses, "dataclass", original))


@patch("fairseq-logging", "fairseq_cli", before_import=True)
def free_root_logger(session: Session, _: Any) -> None:
    """torch-xla configures logging first, after which fairseq's log lines vanish."""
    for handler in logging.root.handlers[:]:
        if type(handler) is logging.StreamHandler:
            logging.root.removeHandler(handler)
            session.patcher.callback(logging.root.addHandler, handler)


@patch("fairseq-numpy", "fairseq", VERSIONS)
def restore_numpy_names(session: Session, _: Any) -> None:
    """fairseq uses np.compat.long, np.int, np.float and percentile(interpolation=), which numpy removed."""
    for name, value in (("compat", types.SimpleNamespace(long=int)), ("int", int), ("float", float)):
        session.patcher.set(np, name, value)

    @session.patcher.wrap(np, "percentile")
    def percentile(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if "interpolation" in kwargs:
            kwargs["method"] = kwargs.pop("interpolation")
        return original(*args, **kwargs)


@patch("fairseq-ordinals", "fairseq", VERSIONS)
def restore_ordinals(session: Session, _: Any) -> None:
    """fairseq calls xm.xrt_world_size and xm.get_ordinal, which torch-xla removed."""
    session.patcher.set(xm, "xrt_world_size", xr.world_size)
    session.patcher.set(xm, "get_ordinal", xr.global_ordinal)


@patch("fairseq-memory-keys", "fairseq", VERSIONS)
def restore_memory_keys(session: Session, _: Any) -> None:
    """fairseq logs the device's kb_free and kb_total, which torch-xla no longer reports."""

    @session.patcher.wrap(xm, "get_memory_info")
    def memory(original: Callable[..., dict[str, int]], *args: Any, **kwargs: Any) -> dict[str, float]:
        if session.job.device.name == "CPU":  # Its memory is the host's.
            host = psutil.virtual_memory()
            return {"kb_free": host.available / 1024, "kb_total": host.total / 1024}
        try:
            info = original(*args, **kwargs)
        except RuntimeError:
            return {"kb_free": float("nan"), "kb_total": float("nan")}
        free = info["bytes_limit"] - info["bytes_used"]
        return {**info, "kb_free": free / 1024, "kb_total": info["bytes_limit"] / 1024}


@patch("fairseq-safe-load", "fairseq", VERSIONS)
def allow_checkpoint_types(session: Session, fairseq: Any) -> None:
    """torch.load's safe mode rejects the plain data types in a fairseq checkpoint."""
    arrays = [np.ndarray, np.dtype, np.dtypes.Float64DType, np.dtypes.Int64DType]
    builders = [value.__reduce__()[0] for value in (np.float64(), np.empty(0))]
    # Published checkpoints hold meters under the module name of their day.
    meters = [
        (getattr(fairseq.meters, name), f"{module}.{name}")
        for module in ("fairseq.meters", "fairseq.logging.meters")
        for name in ("AverageMeter", "StopwatchMeter", "TimeMeter")
    ]
    known: list[Any] = [argparse.Namespace, collections.defaultdict, dict, *arrays, *builders, *meters]
    session.patcher.enter_context(torch.serialization.safe_globals(known))


@patch("fairseq-no-fast-path", "fairseq", VERSIONS)
def disable_better_transformer(session: Session, fairseq: Any) -> None:
    """The BetterTransformer fast path fails when a loaded checkpoint is evaluated before any training."""
    # Both modules switch it on by parsing torch's version, which also crashes on one like 2.9.0a0.
    old_torch = types.ModuleType("torch")
    vars(old_torch).update(vars(torch), __version__="1.0.0")
    layers = fairseq.modules.transformer_layer
    if "load_to_BT" in layers.TransformerEncoderLayerBase.__init__.__code__.co_names:
        for module in (layers, fairseq.models.transformer.transformer_encoder):
            session.patcher.set(module, "torch", old_torch)


PATCHES = [
    allow_mutable_defaults,
    free_root_logger,
    restore_numpy_names,
    restore_ordinals,
    restore_memory_keys,
    allow_checkpoint_types,
    disable_better_transformer,
]
