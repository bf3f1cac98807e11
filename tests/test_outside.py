"""Runs that an outside launcher starts, and runs of many ranks."""

import socket
import subprocess
import sys

import numpy as np
import pytest
from helpers import WORKLOADS, losses, reported, script, train, until
from made_up import record_run

import xla_dash
from xla_dash.cli import main
from xla_dash.settings import Settings
from xla_dash.views.traces import RunTraces


def two_nodes(*target):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    command = [f"--master-port={port}", "-m", "xla_dash", "run", "--out", "shared", *target]
    return [subprocess.Popen([*torchrun, f"--node-rank={node}", *command]) for node in range(2)]


def test_two_torchrun_nodes_show_as_one_run(monkeypatch):
    nodes = two_nodes("--bucketing", WORKLOADS / "plain.py")
    live = until(lambda: xla_dash.runs("."))[0]
    assert live.status == "running"
    assert [node.wait() for node in nodes] == [0, 0]
    alone = train("plain", bucketing=True)
    for run in (live, xla_dash.load("shared")):
        assert (run.status, run.settings.nprocs, run.summary["global_batch_size"]) == ("finished", 2, 8)
        np.testing.assert_allclose(losses(run), losses(alone), atol=1e-5)
        first, second = reported(run.output)
        assert first["weights"] == second["weights"]

    for name, value in {"TORCHELASTIC_RUN_ID": "none", "RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(xla_dash.XlaDashError, match="already holds an earlier run"):
        xla_dash.run(script(""), out="shared")
    assert main(["run", "train.py"]) == 2


def test_256_ranks_are_a_band_and_their_outliers():
    def loss(rank, steps):
        return np.random.default_rng(rank).normal(1 / steps, 0.01) + (rank == 77)

    run = record_run("pod", np.full(3000, 0.1), Settings(nprocs=256), loss=loss)
    lines = [trace for trace in RunTraces(run).traces(ranks_apart=True) if trace.panel == "loss"]
    assert [line.band or line.rank for line in lines] == ["low", "high", "median", 77]
    low, high, median, outlier = (line.y for line in lines)
    assert (low < median).all() and (median < high).all() and (high < outlier).all()
    assert len(low) <= 802
