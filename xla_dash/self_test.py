"""Short real runs that show whether each probe and toggle works on this device."""

from __future__ import annotations

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from xla_dash import devices, targets
from xla_dash.errors import RunFailed
from xla_dash.launch.start import start
from xla_dash.settings import Settings
from xla_dash.stored import Run
from xla_dash.units import format_bytes

# A name, whether it passed, and the evidence.
Result = tuple[str, bool, str]
_STEPS = 5
# A TPU multiplies fp32 matrices in bf16, so even equal work differs a little.
_SAME_LOSS, _CLOSE_LOSS = 0.01, 0.1


def _train(folder: str, lesson: str, *args: str, **toggles: Any) -> Run:
    settings = Settings(out=str(Path(folder, uuid.uuid4().hex)), steps=_STEPS, **toggles)
    run = Run(start(targets.resolve(["-m", f"xla_dash.lessons.{lesson}", *args]), settings))
    with contextlib.suppress(RunFailed):
        run.wait()
    return run


def _against(name: str, run: Run, baseline: Run, tolerance: float, also: bool = True) -> Result:
    if run.status != "finished" or len(run.record.loss) != len(baseline.record.loss):
        return name, False, (run.error or "it recorded too few losses").splitlines()[-1]
    gap = float(np.abs(run.record.loss.y.array - baseline.record.loss.y.array).max())
    return name, gap <= tolerance and also, f"{run.summary['compiles']} compiled, loss within {gap:.1g}"


def run_checks() -> Iterator[Result]:
    device = devices.detect(os.environ)
    replicas = 2 if device.name == "CPU" else device.replica_counts()[-1]
    batch = ("--batch-size", str(max(16, replicas)))
    with tempfile.TemporaryDirectory() as folder:
        stock = _train(folder, "quickstart", *batch)
        summary = stock.summary
        yield "training", stock.steps == _STEPS, (stock.error or f"{stock.steps} steps").splitlines()[-1]
        if stock.steps != _STEPS:
            return
        graphs = summary["compiles"] + summary["cache_hits"]
        yield "loss", None not in summary["loss"], f"{summary['final_loss']} at the end"
        yield (
            "compiles",
            graphs > 1,
            f"{summary['compiles']} compiled, {summary['cache_hits']} from the cache",
        )
        yield "host RAM", bool(summary["peak_host_bytes"]), format_bytes(summary["peak_host_bytes"])
        source = stock.record.ranks[0].facts.device_memory_source
        yield (
            "device memory",
            bool(summary["peak_device_bytes"]),
            f"{format_bytes(summary['peak_device_bytes'])}, {source}",
        )

        codes = sorted({f.code for f in _train(folder, "host_reads").findings if f.line})
        yield "findings", "host-read" in codes, ", ".join(codes) or "none"

        bucketed = _train(folder, "quickstart", *batch, bucketing=True)
        yield _against(
            "bucketing", bucketed, stock, _SAME_LOSS, len(bucketed.record.ranks[0].compiles) < graphs
        )
        narrow = _train(folder, "quickstart", *batch, bucketing=True, bf16=True)
        yield _against("bf16", narrow, stock, _CLOSE_LOSS, narrow.summary["loss"] != bucketed.summary["loss"])
        if replicas > 1:
            replicated = _train(folder, "quickstart", *batch, bucketing=True, nprocs=replicas)
            yield _against(f"nprocs {replicas}", replicated, stock, _SAME_LOSS)
