"""Seeded faults at random moments: the run always opens, and nothing is left running.

FAULT_ROUNDS=200 is the long form, which `make test-faults` runs.
"""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from helpers import is_gone, script, until

import xla_dash
from xla_dash.views import exports

pytestmark = pytest.mark.xdist_group("faults")

FAULTS = ("worker", "supervisor", "disk", "truncation", "kernel")
TRAINING = """
import os, time, torch_xla.core.xla_model as xm
# The ranks must agree to end, or one leaves the other in its all-reduce.
while not xm.all_reduce("sum", torch.tensor([float(os.path.exists(os.sys.argv[1]))]).to(device)).item():
    model(torch.randn(8, 4).to(device)).pow(2).mean().backward()
    xm.optimizer_step(optimizer, barrier=True); optimizer.zero_grad(); print("a step" * 20); time.sleep(0.002)
"""
# Stands for a notebook's kernel: it starts a run for each line that it is sent.
KERNEL = """
import sys, xla_dash
for line in sys.stdin:
    path, out, done, nprocs = line.split()
    print(xla_dash.run(path, [done], out=out, nprocs=nprocs, background=True).path, flush=True)
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("kernel")


@pytest.fixture(scope="module")
def kernel(home):
    started = []

    def alive():
        if not started or started[-1].poll() is not None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
            started.append(subprocess.Popen([sys.executable, "-c", KERNEL], cwd=home, **pipes))
        return started[-1]

    yield alive
    for process in started:
        process.communicate()


@contextlib.contextmanager
def small_disk(path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", path], check=False).returncode:
        pytest.skip("a small disk cannot be mounted here")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def fill(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))


def processes_of(run, kernel):
    """Its supervisor, and everything that the warm parent has forked."""
    until(lambda: run.record.parts[""].keeper.pid != kernel.pid)
    parents = [p for p in psutil.Process(kernel.pid).children() if "warm_parent" in " ".join(p.cmdline())]
    return run.record.parts[""].keeper.pid, [
        p.pid for parent in parents for p in parent.children(recursive=True)
    ]


@pytest.mark.parametrize("seed", range(int(os.environ.get("FAULT_ROUNDS", "10"))))
def test_a_fault_at_a_random_moment(seed, kernel, home, tmp_path):
    rng, fault, disk, owner = random.Random(seed), FAULTS[seed % len(FAULTS)], tmp_path / "disk", kernel()
    disk.mkdir()
    with small_disk(disk) if fault == "disk" else contextlib.nullcontext():
        print(
            tmp_path / script(TRAINING),
            disk / "run",
            tmp_path / "done",
            rng.choice([1, 1, 2]),
            file=owner.stdin,
        )
        run = xla_dash.load(owner.stdout.readline().strip())
        until(lambda: processes_of(run, owner)[1])
        time.sleep(rng.uniform(0, 1.2))
        supervisor, workers = processes_of(run, owner)
        steps_before = run.steps
        if fault == "disk":
            fill(disk)
            time.sleep(rng.uniform(0.1, 0.5))
        if fault in ("disk", "truncation"):
            Path("done").touch()
        else:
            victims = {"worker": rng.choice(workers), "supervisor": supervisor, "kernel": owner.pid}
            os.kill(victims[fault], signal.SIGKILL)
        if fault == "kernel":
            owner.wait()
        until(lambda: run.status != "running" and all(map(is_gone, [supervisor, *workers])))
        assert run.status == ("finished" if fault in ("disk", "truncation") else "killed")
        until(lambda: not strays(home, owner), seconds=20)
        if fault == "truncation":
            for file in run.path.glob("*.jsonl"):
                os.truncate(file, rng.randint(0, file.stat().st_size))

        reopened = xla_dash.load(run.path)
        assert fault == "truncation" or reopened.steps >= steps_before
        assert fault != "disk" or "The disk filled up" in reopened.notes[-1]
        assert reopened.summary["steps"] == len(reopened.to_pandas())
        assert exports.as_markdown([reopened])


def strays(home, kernel):
    """Found by their working folder, which an orphan keeps. The kernel and its warm parent may stay."""
    found = []
    for process in psutil.process_iter(["cwd", "ppid"]):
        if process.info["cwd"] == str(home) and kernel.pid not in (process.pid, process.info["ppid"]):
            found.append(process)
    return found
