"""Shared by the workloads, which know nothing of xla_dash."""

import json
import os

import torch
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.runtime as xr

VOCABULARY = 50


def sentences(count, seed=0, longest=30):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, longest, (count,), generator=generator).tolist()
    return [torch.randint(3, VOCABULARY, (length,), generator=generator) for length in lengths]


def report(model, **more):
    """torch-xla's own counts, then a sample of the weights."""
    xm.wait_device_ops()
    counts = {
        "compiles": met.metric_data("CompileTime")[0],
        "executions": met.counter_value("ExecuteComputation"),
    }
    # Attention's key bias has no true gradient, so Adam turns its rounding noise into steps.
    kept = [p for name, p in model.named_parameters() if "bias" not in name]
    weights = torch.cat([p.detach().cpu().float().flatten() for p in kept])
    sample = weights[:: max(1, len(weights) // 100)].tolist()
    line = json.dumps({"rank": xr.global_ordinal(), "weights": sample, **counts, **more})
    os.write(1, f"\nREPORT {line}\n".encode())  # One write, as ranks share the pipe.
