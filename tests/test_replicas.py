"""nprocs trains one model on shares of the data."""

from importlib.metadata import version

import numpy as np
import pytest
from helpers import TRANSFORMERS_4, WORKLOADS, losses, reported, script, train, weights

import xla_dash

HALF = ("--per_device_train_batch_size", "4")


def assert_match(two, one):
    assert "unsharded-data" not in [finding.code for finding in two.findings]
    assert two.summary["global_batch_size"] == one.summary["global_batch_size"] == 8
    np.testing.assert_array_equal(weights(two, 0), weights(two, 1))
    np.testing.assert_allclose(weights(two), weights(one), atol=3e-4)
    np.testing.assert_allclose(losses(two), losses(one), atol=3e-5, equal_nan=False)


@pytest.mark.parametrize("launch", ["launch", "spawn"])
def test_a_script_that_launches_itself_obeys_nprocs(launch):
    two = train("plain", "--launch", launch, nprocs=2, bucketing=True)
    assert_match(two, train("plain", bucketing=True))
    assert [report["index"] for report in reported(two.output)] == [0, 1]
    assert two.output.count("before the launch") == two.output.count("after the launch") == 1


def test_accelerate():
    assert_match(train("accelerated", "--batch", "4", nprocs=2), train("accelerated", bucketing=True))


@pytest.mark.parametrize("task", ["classify", "causal"])
def test_trainer(task):
    args = ("trainer", task, "--rows", "48", "--max_grad_norm", "100", "--evaluate")
    two, one = train(*args, *HALF, nprocs=2, bucketing=True), train(*args, bucketing=True)
    assert_match(two, one)
    assert reported(two.output)[0]["predictions"]["shape"] == reported(one.output)[0]["predictions"]["shape"]


@pytest.mark.xdist_group("transformers-4")
def test_trainer_of_transformers_4():
    command = f"PYTHONPATH={TRANSFORMERS_4} {WORKLOADS / 'trainer.py'} classify --rows 48"
    assert_match(xla_dash.run(command, HALF, nprocs=2, bucketing=True), xla_dash.run(command, bucketing=True))


@pytest.mark.skipif(version("transformers") < "5", reason="BERT takes no loss arguments before 5")
def test_the_trainer_doubles_the_loss_without_its_patch(without_patch):
    without_patch("trainer-loss-scale")
    run = train("trainer", "classify", "--max_steps", "1", nprocs=2)
    assert losses(run)[0] == pytest.approx(2 * np.log(2), rel=0.05)


def test_evaluation_counts_samples_twice_without_its_patch(without_patch):
    without_patch("accelerate-last-batch")
    run = train("trainer", "classify", "--max_steps", "1", "--evaluate", nprocs=2, bucketing=True)
    assert reported(run.output)[0]["predictions"]["shape"][0] != 20


def test_unseeded_replicas_end_with_identical_weights(without_patch):
    args = ("trainer", "classify", "--unseeded", "--max_steps", "1")
    run = train(*args, nprocs=2)
    np.testing.assert_array_equal(weights(run, 0), weights(run, 1))
    without_patch("same-initial-weights")
    run = train(*args, nprocs=2)
    assert np.abs(weights(run, 0) - weights(run, 1)).max() > 0.01


def test_unrelated_copies_are_refused_with_the_lines_to_add(without_patch):
    path = script("for _ in range(3): step()")
    with pytest.raises(
        xla_dash.RunFailed, match=r"(?s)2 unrelated copies.*DistributedSampler.*xm.optimizer_step"
    ) as caught:
        xla_dash.run(path, nprocs=2)
    assert caught.value.run.steps == 0
    without_patch("refuse-unrelated-replicas")
    run = xla_dash.run(path, nprocs=2)
    assert (run.steps, [finding.code for finding in run.findings]) == (3, ["unsharded-data"])


def test_torch_distributed_works_over_the_cpu_replicas():
    run = xla_dash.run(
        script("""
        import torch.distributed as dist, torch_xla.core.xla_model as xm, torch_xla.distributed.xla_backend
        dist.init_process_group("xla", init_method="xla://")
        mine = torch.tensor([1.0 + dist.get_rank()]).to(device)
        gathered = xm.all_gather(mine).tolist()
        dist.all_reduce(mine)
        assert (dist.get_world_size(), mine.item(), gathered) == (2, 3, [1, 2])
        assert xm.mesh_reduce("ranks", dist.get_rank(), list) == [0, 1]
        """),
        nprocs=2,
    )
    assert run.status == "finished"


def test_the_first_failure_is_shown_not_its_echo():
    path = script("""
        import torch_xla.core.xla_model as xm, torch_xla.runtime as xr
        if xr.global_ordinal() == 1:
            raise ValueError("only rank one")
        xm.rendezvous("never")
        """)
    with pytest.raises(xla_dash.RunFailed, match="only rank one"):
        xla_dash.run(path, nprocs=2)


def test_notebook_launcher_obeys_nprocs():
    from_script = """
        from accelerate import Accelerator, notebook_launcher
        notebook_launcher(lambda word: print(f"{word} {Accelerator().num_processes}"), ("replicas",), 8)
        """
    assert xla_dash.run(script(from_script, prelude=""), nprocs=2).output.count("replicas 2") == 2


def test_a_large_weight_is_broadcast_only_where_replicas_differ():
    path = script("""
        import torch_xla.core.xla_model as xm, torch_xla.runtime as xr
        model = torch.nn.Sequential(torch.nn.Embedding(5000, 64), torch.nn.Linear(64, 4096, bias=False))
        model[0].weight.data[-1] += 1e-4 * xr.global_ordinal()
        broadcast = xm.collective_broadcast
        xm.collective_broadcast = lambda sent: (print("SENT", list(map(len, sent))), broadcast(sent))
        model.to(device)(torch.tensor([1]).to(device))
        print("LAST", model[0].weight.cpu()[-1, 0].item())
        """)
    lines = [
        line for line in xla_dash.run(path, nprocs=2).output.splitlines() if line[:4] in ("SENT", "LAST")
    ]
    assert len(lines) == 4
    assert [line for line in sorted(set(lines)) if "LAST" not in line] == ["SENT [5000]"]
    assert len(set(lines)) == 2
