"""Bucketing compiles less and leaves the result as it was."""

import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
from helpers import TRANSFORMERS_4, WORKLOADS, losses, reported, script, train, weights

import xla_dash


def assert_same_result(bucketed, stock):
    np.testing.assert_allclose(losses(bucketed), losses(stock), atol=2e-5, rtol=2e-5, equal_nan=False)
    np.testing.assert_allclose(weights(bucketed), weights(stock), atol=3e-4)
    assert not [note for note in bucketed.notes if "fault" in note]


def training_compiles(run):
    """Steps in which something was compiled."""
    return len({event.step for event in run.record.ranks[0].compiles if event.during == "training"})


def assert_same_evaluation(bucketed, stock):
    ours, theirs = reported(bucketed.output)[0], reported(stock.output)[0]
    assert ours["eval_loss"] == pytest.approx(theirs["eval_loss"], rel=1e-4)
    assert ours["predictions"].pop("total") == pytest.approx(theirs["predictions"].pop("total"), rel=1e-4)
    assert ours["predictions"] == theirs["predictions"]
    assert bucketed.to_pandas().eval_loss.iloc[-1] == ours["eval_loss"]


@pytest.mark.parametrize(
    "args",
    [
        "classify --evaluate",
        "regress",
        "tag --evaluate",
        "mask",
        "causal --gradient_accumulation_steps 2",
        "causal-left",
        "translate --evaluate",
        "translate --label_smoothing_factor 0.1",
    ],
)
def test_trainer_tasks(args):
    stock, bucketed = (train("trainer", *args.split(), bucketing=on) for on in (False, True))
    assert_same_result(bucketed, stock)
    assert training_compiles(bucketed) <= 3
    assert bucketed.summary["compiles"] < stock.summary["compiles"]
    assert not [note for note in bucketed.notes if "dimension" in note]
    if "--evaluate" in args:
        assert_same_evaluation(bucketed, stock)


@pytest.mark.xdist_group("transformers-4")
@pytest.mark.parametrize("task", ["classify", "causal", "translate"])
def test_transformers_4(task):
    command = f"PYTHONPATH={TRANSFORMERS_4} {WORKLOADS / 'trainer.py'} {task} --evaluate"
    stock, bucketed = (xla_dash.run(command, bucketing=on) for on in (False, True))
    assert "no-mask-read-4" in bucketed.summary["patches"]
    assert_same_result(bucketed, stock)
    assert_same_evaluation(bucketed, stock)
    assert training_compiles(bucketed) <= 3
    assert bucketed.summary["compiles"] < stock.summary["compiles"]


@pytest.mark.parametrize("workload", ["plain", "accelerated"])
def test_loops(workload):
    stock, bucketed = train(workload), train(workload, bucketing=True)
    assert_same_result(bucketed, stock)
    assert bucketed.summary["compiles"] <= 3 < stock.summary["compiles"]
    assert not bucketed.findings


@pytest.mark.parametrize(
    ("model", "reason"),
    [("unmasked", "padding changes"), ("batchnorm", "BatchNorm"), ("tagger", "computed outside the model")],
)
def test_padding_that_is_not_inert_is_left_alone_with_the_reason(model, reason):
    stock, bucketed = (train("plain", "--model", model, bucketing=on) for on in (False, True))
    assert_same_result(bucketed, stock)
    [note] = bucketed.notes
    assert "dimension 1" in note
    assert reason in note


MASKED = """
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(9, 4, padding_idx=0)
        self.places = torch.nn.Embedding(21, 4)
        self.mix = torch.nn.Linear(4, 4)
        torch.nn.init.zeros_(self.mix.bias)
        self.calls = 0
    def forward(self, tokens):
        self.calls += 1
        return {forward}
model = Model().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for length in (5, 6, 9, 18, 21, 7):
    loss = model(torch.randint(1, 9, (3, length)).to(device)).pow(2).mean()
    loss.backward(); optimizer.step(); optimizer.zero_grad(); torch_xla.sync()
print(model.calls, torch.rand(1).item())
"""


@pytest.mark.parametrize(
    "forward",
    [
        "self.mix(self.words(tokens)).sum(1)",
        "((self.words(tokens) + self.places.weight[: tokens.shape[1]]) * (tokens > 0)[..., None]).sum(1)",
        "self.words(tokens)[:, -1]",
    ],
    ids=["inert only while the bias is zero", "a limit on positions", "reads the last position"],
)
def test_traps(forward):
    path = script(MASKED.format(forward=forward))
    stock, bucketed = (xla_dash.run(path, bucketing=on) for on in (False, True))
    np.testing.assert_allclose(losses(bucketed), losses(stock), rtol=1e-5)
    assert bucketed.output == stock.output  # The rehearsals left no trace in the model or the generator.


def test_a_batch_of_one_row_does_not_vouch_for_filler_rows():
    path = script("""
        class Regressor(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x).pow(2).mean()
        model = Regressor(4, 1).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for rows in (4, 1, 3, 2):
            model(torch.randn(rows, 4).to(device)).backward()
            optimizer.step(); optimizer.zero_grad(); torch_xla.sync()
        """)
    stock, bucketed = (xla_dash.run(path, bucketing=on) for on in (False, True))
    np.testing.assert_allclose(losses(bucketed), losses(stock), rtol=1e-5)
    assert "short batches alone" in bucketed.notes[0]


def test_a_model_with_dropout_is_still_padded():
    path = script(MASKED.format(forward="torch.nn.functional.dropout(self.words(tokens), 0.5).sum(1)"))
    run = xla_dash.run(path, bucketing=True)
    assert not run.notes
    assert run.summary["compiles"] < 6


@pytest.mark.parametrize(
    ("patch", "figure"),
    [("early-adam-state", "compiles"), ("no-mask-read", "executions"), ("trainer-bucketing", "compiles")],
)
def test_each_graph_patch_removes_graphs(patch, figure, without_patch):
    patched = train("trainer", "causal", bucketing=True)
    without_patch(patch)
    assert train("trainer", "causal", bucketing=True).summary[figure] > patched.summary[figure]


@pytest.mark.xdist_group("transformers-4")
def test_the_older_mask_patch_removes_graphs(without_patch):
    command = f"PYTHONPATH={TRANSFORMERS_4} {WORKLOADS / 'trainer.py'} classify"
    patched = xla_dash.run(command, bucketing=True)
    without_patch("no-mask-read-4")
    assert xla_dash.run(command, bucketing=True).summary["executions"] > patched.summary["executions"]


def test_a_warm_up_and_weight_decay_stay_in_one_graph(without_patch):
    args = ("trainer", "causal", "--warmup_steps", "2", "--weight_decay", "0.1")
    bucketed = train(*args, bucketing=True)
    assert_same_result(bucketed, train(*args))
    assert training_compiles(bucketed) == 1
    without_patch("one-op-adam")
    assert training_compiles(train(*args, bucketing=True)) > 1


@pytest.mark.parametrize(
    "optimizer", ["Adam(p, weight_decay=0.1)", "AdamW(p, amsgrad=True)", "AdamW(p, 1.0)"]
)
def test_adam_is_still_adam(optimizer):
    path = script(f"""
        model.unused = torch.nn.Linear(1, 1).to(device)
        p = model.parameters()
        optimizer = torch.optim.{optimizer}
        for _ in range(6):
            step()
            model.weight.data.mul_(0.9)
        print(len(optimizer.state), *optimizer.state[model.weight], optimizer.state[model.weight]["step"])
        """)
    stock, bucketed = (xla_dash.run(path, bucketing=on) for on in (False, True))
    np.testing.assert_allclose(losses(bucketed), losses(stock), rtol=1e-5)
    assert bucketed.output == stock.output


def test_clipping_is_still_clipping(without_patch):
    path = script("""
        from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm
        def halves(weights, most):
            norm = get_total_norm(weight.grad for weight in model.parameters())
            clip_grads_with_norm_(weights, most, norm)
            return norm
        by_largest = lambda weights, most: clip_grad_norm_(weights, most, norm_type="inf")
        for clip in (clip_grad_norm_, halves, by_largest):
            for most, spoiled in ((0.1, 1), (100, 1), (1, float("nan"))):
                optimizer.zero_grad()
                model(torch.randn(8, 4).to(device)).pow(2).mean().backward()
                model.bias.grad *= spoiled
                norm = clip(model.parameters(), most)
                traced = torch_xla._XLAC._get_xla_tensors_text([model.weight.grad])
                print(norm.item(), *model.weight.grad.flatten().tolist(), int("xla::scaled" in traced))
        """)
    fused = np.loadtxt(xla_dash.run(path, bucketing=True).output.splitlines())
    without_patch("one-op-clipping")
    stock = np.loadtxt(xla_dash.run(path, bucketing=True).output.splitlines())
    np.testing.assert_allclose(fused[:, :-1], stock[:, :-1], rtol=1e-5)
    assert list(fused[:, -1] - stock[:, -1]) == [1] * 6 + [0] * 3


def test_a_last_batch_of_one_row_compiles_nothing():
    stock, bucketed = (train("trainer", "classify", "--rows", "17", bucketing=on) for on in (False, True))
    assert_same_result(bucketed, stock)
    assert bucketed.steps == 3
    assert training_compiles(bucketed) == 1


DOUBLING = """
weight, ones = torch.ones(384, 384).to("xla"), torch.ones(256, 384).to("xla")
for _ in range(4):
    product = (ones @ weight).mean() / 384
    weight += product
    torch_xla.sync()
print(product.item())
"""


@pytest.mark.skipif(not version("torch-xla").startswith("2.9."), reason="the fault is torch-xla 2.9's")
def test_a_graph_that_runs_again_sees_its_updated_weights(monkeypatch):
    def printed(*lines):
        source = "\n".join(["import torch, torch_xla, xla_dash", *lines])
        return subprocess.check_output([sys.executable, "-c", source], text=True)

    monkeypatch.setenv("XLA_FLAGS", "")
    assert xla_dash.run(script(DOUBLING, "import torch, torch_xla")).output == "8.0\n"
    watch = f"with xla_dash.watch() as run: exec({DOUBLING!r})"
    assert printed(watch).startswith("8.0\n")
    load = "import IPython; IPython.InteractiveShell.instance().run_line_magic('load_ext', 'xla_dash')"
    assert printed(load, DOUBLING) == "8.0\n"
    too_late = printed("torch_xla.device()", watch, "print(run.notes)")
    assert too_late.startswith("1.0\n")
    assert "out-of-date weights" in too_late


def test_given_edges_are_used_and_the_plan_is_shown():
    run = train("accelerated", "--batch", "2", buckets=[16, 24, 32])
    plan = run.summary["plan"]
    assert {tuple(bucket) for bucket in plan["buckets"]} == {(2, 16), (2, 24), (2, 32)}
    assert sum(count for _, count in plan["lengths"]) == run.steps == 24
    assert 0 < plan["padding_share"] < 0.3
    assert_same_result(run, train("accelerated", "--batch", "2", bucketing=True))
