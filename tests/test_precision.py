"""bf16 changes what the graph computes in, and means the same in every framework."""

import numpy as np
import pytest
from helpers import losses, script, train

import xla_dash

INSPECT = """
import re, torch, torch_xla
{before}
device = torch_xla.device()
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 1)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
{prepare}
with {context}:
    output = model(torch.randn(8, 4).to(device))
text = torch_xla._XLAC._get_xla_tensors_hlo([output])
output.sum().backward(); optimizer.step(); torch_xla.sync()
weight = torch_xla._XLAC._get_xla_tensors_hlo([next(model.parameters()) + 0])
print(*set(re.findall(r"= (\\w+)\\[\\S* dot\\(", text)), re.search(r"(\\w+)\\[4,4", weight)[1], output.dtype)
"""
FP32, MIXED, NARROW = "f32 f32 torch.float32", "bf16 f32 torch.float32", "bf16 bf16 torch.float32"
OWN_AUTOCAST = {"context": "torch.autocast('xla', dtype=torch.bfloat16)"}
VARIABLE = {"before": "from os import environ as e; e['XLA_USE_BF16'] = '1'"}
ACCELERATE = {
    "prepare": "import accelerate; accelerator = accelerate.Accelerator(mixed_precision='bf16');"
    " model = accelerator.prepare(model); print(accelerator.mixed_precision)"
}


def dtypes(target, **options):
    """Of the matrix products, the weights and the output."""
    source = INSPECT.format(**{"before": "", "prepare": "", "context": "torch.enable_grad()", **target})
    return xla_dash.run(script(source, prelude=""), **options).output.strip().splitlines()


@pytest.mark.parametrize(
    ("target", "options", "expected"),
    [
        ({}, {}, FP32),
        ({}, {"bf16": True}, MIXED),
        ({}, {"bf16_weights": True}, NARROW),
        (OWN_AUTOCAST, {}, "bf16 f32 torch.bfloat16"),
        (OWN_AUTOCAST, {"bf16": False}, FP32),
        (ACCELERATE, {}, MIXED),
        (ACCELERATE, {"bf16": False}, FP32),
    ],
)
def test_dtypes_in_the_graph(target, options, expected):
    assert dtypes(target, **options)[-1] == expected


def test_the_toggle_beats_xla_use_bf16(without_patch):
    assert dtypes(VARIABLE, bf16=False)[-1] == FP32
    without_patch("no-bf16-variables")
    assert dtypes(VARIABLE, bf16=False)[-1] == NARROW


def test_the_toggle_replaces_accelerates_setting(without_patch):
    assert dtypes(ACCELERATE, bf16=True)[-2:] == ["no", MIXED]
    without_patch("accelerate-precision")
    assert dtypes(ACCELERATE, bf16=True)[-2] == "bf16"


@pytest.mark.parametrize("option", ["bf16", "bf16_weights"])
@pytest.mark.parametrize("task", ["classify", "causal"])
def test_a_trainer_in_bf16_stays_near_fp32(task, option):
    full, narrow = (
        train("trainer", task, bucketing=True),
        train("trainer", task, bucketing=True, **{option: True}),
    )
    assert 0 < np.abs(losses(full) - losses(narrow)).max() < 0.05
    assert not narrow.notes
