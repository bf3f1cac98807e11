"""Watching records what torch-xla counts, and changes nothing."""

import numpy as np
import pytest
from helpers import bare, losses, reported, script, train, weights

import xla_dash


@pytest.mark.parametrize(
    "command",
    [("plain",), ("accelerated",), ("trainer", "causal", "--optim", "adamw_torch", "--logging_steps", "2")],
    ids=lambda command: command[0],
)
def test_a_watched_run_equals_the_bare_one(command):
    expected = bare(*command)
    run = train(*command)
    [watched] = reported(run.output)
    assert watched == expected
    assert run.summary["compiles"] == expected["compiles"]
    assert run.summary["executions"] == expected["executions"]
    assert not np.isnan(losses(run)).any()
    assert not run.notes
    if "losses" in expected:
        assert run.summary["loss"] == expected["losses"]
    if "train_loss" in expected:
        assert losses(run).mean() == pytest.approx(expected["train_loss"], rel=1e-5)


def test_a_step_is_an_update_and_its_loss_sums_the_micro_batches():
    whole, halves = train("plain"), train("plain", "--batch", "4", "--accumulate", "2")
    assert halves.steps == whole.steps == 12
    assert halves.summary["global_batch_size"] == 8
    np.testing.assert_allclose(losses(halves), losses(whole), atol=1e-5)
    np.testing.assert_allclose(weights(halves), weights(whole), atol=1e-4)


def test_compiles_land_on_the_step_whose_shape_is_new():
    run = xla_dash.run(
        script("""
        for rows in (3, 3, 5, 3, 7):
            model(torch.randn(rows, 4).to(device)).sum().backward()
            optimizer.step(); optimizer.zero_grad(); torch_xla.sync()
        """)
    )
    frame = run.to_pandas()
    assert list(frame.compiles) == [1, 0, 1, 0, 1]
    assert list(frame.samples) == [3, 3, 5, 3, 7]
    assert [event.shapes["input"] for event in run.record.ranks[0].compiles] == [[3, 4], [5, 4], [7, 4]]
    assert [finding.code for finding in run.findings] == ["shape-change"]
    assert "from 3×4 to 5×4" in run.findings[0].message


def test_a_loop_with_no_boundary_gets_its_loss_from_its_own_reads():
    run = xla_dash.run(
        script("""
        for _ in range(4):
            loss = model(torch.randn(8, 4).to(device)).pow(2).mean()
            loss.backward(); optimizer.step(); optimizer.zero_grad()
            print(loss.item())
        """)
    )
    assert run.summary["loss"] == [float(line) for line in run.output.split()]
    assert run.summary["compiles"] == run.summary["executions"] == 4


def test_logging_adds_no_graph():
    run = xla_dash.run(
        script("""
        import xla_dash
        for number in range(5):
            loss = model(torch.randn(8, 4).to(device)).pow(2).mean()
            doubled = loss * 2
            xla_dash.log(doubled=doubled, number=number, words="text", many=model.weight)
            loss.backward(); optimizer.step(); optimizer.zero_grad(); torch_xla.sync()
        """)
    )
    frame = run.to_pandas()
    np.testing.assert_allclose(frame.doubled, 2 * frame.loss)
    assert list(frame.number) == [0, 1, 2, 3, 4]
    assert (run.summary["compiles"], run.summary["executions"]) == (1, 5)
    assert [note.split("`")[1] for note in run.notes] == ["words", "many"]


def test_a_logged_loss_replaces_the_found_one_and_nan_is_a_finding():
    run = xla_dash.run(
        script("import xla_dash\nfor value in (3, float('nan'), 1): step(); xla_dash.log(loss=value)")
    )
    assert run.summary["loss"] == [3, None, 1]
    assert [(f.code, f.message) for f in run.findings] == [("bad-loss", "The loss was NaN at step 2.")]


def test_counts_survive_the_target_clearing_them():
    run = xla_dash.run(
        script("""
        import torch_xla.core.xla_model as xm, torch_xla.debug.metrics as met
        for rows in (3, 4, 5):
            model(torch.randn(rows, 4).to(device)).sum().backward()
            optimizer.step(); optimizer.zero_grad(); torch_xla.sync()
            xm.wait_device_ops(); met.clear_all()
        """)
    )
    assert (run.summary["compiles"], run.summary["executions"]) == (3, 3)


def test_two_optimizers_on_one_loss_are_one_step():
    run = xla_dash.run(
        script("""
        optimizers = [torch.optim.SGD([p], lr=0.1) for p in model.parameters()]
        for _ in range(3):
            model(torch.randn(8, 4).to(device)).sum().backward()
            for one in optimizers: one.step(); one.zero_grad()
            torch_xla.sync()
        """)
    )
    assert run.steps == 3


def test_a_fault_in_the_probe_does_not_end_the_run():
    run = xla_dash.run(
        script("""
        import xla_dash.worker.batches
        xla_dash.worker.batches.describe = None
        for _ in range(3): step()
        """)
    )
    assert (run.status, run.steps) == ("finished", 3)
    assert "training went on" in run.notes[0]
    assert run.summary["global_batch_size"] is None


def test_memory_figures_follow_real_allocations():
    run = xla_dash.run(
        script("""
        import time
        model = torch.nn.Sequential(torch.nn.Linear(4, 2048), torch.nn.Linear(2048, 2048)).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        step(); time.sleep(2)
        kept = torch.ones(2**27)
        step(); time.sleep(2)
        """)
    )
    host = run.record.host_bytes
    before = host.y.array[host.x.array < run.record.ranks[0].time.array[0] + 1.9][-1]
    assert run.summary["peak_host_bytes"] - before > 0.8 * 2**29
    assert 2**24 < run.summary["peak_device_bytes"] < 2**27


def test_what_was_never_measured_is_null():
    summary = xla_dash.run(script("print('no training')", prelude="")).summary
    assert summary["steps"] == 0
    assert summary["peak_device_bytes"] is summary["final_loss"] is summary["global_batch_size"] is None


def test_the_targets_own_tensorboard_log_is_written():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = xla_dash.run(
        script("""
        from torch.utils.tensorboard import SummaryWriter
        with SummaryWriter("board") as writer:
            for number in range(3): writer.add_scalar("loss", step(), number)
        """)
    )
    assert [event.value for event in EventAccumulator("board").Reload().Scalars("loss")] == run.summary[
        "loss"
    ]
