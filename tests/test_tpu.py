"""The TPU module against fake sysfs and /proc trees, after torch-xla 2.9's `_internal/tpu.py` and `pjrt.py`.

Real torch-xla is never pointed at them. Where a test trains, the device is renamed to the CPU one.
"""

import os
from pathlib import Path

import pytest
from helpers import codes, failed, script, write

import xla_dash
from xla_dash import XlaDashError, devices, doctor
from xla_dash.devices.base import MemoryGauge
from xla_dash.devices.tpu import Tpu
from xla_dash.launch import outside

V5E, V3 = "0x0063", "0x0027"


def tpu_host(chip, count, environment=os.environ):
    """Google's network card has the same vendor."""
    for slot, device in enumerate([*[chip] * count, "0x0042"]):
        write(f"sys/bus/pci/devices/{slot}/vendor", "0x1ae0")
        write(f"sys/bus/pci/devices/{slot}/device", device)
    return Tpu(environment, Path.cwd())


@pytest.fixture
def launched_like_a_tpu(monkeypatch, tmp_path):
    """One v3 chip: two replicas as threads of one process, which is just what two CPU devices give."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def detect(environment):
        more = {"CPU_NUM_DEVICES": "2", "XDG_CACHE_HOME": str(tmp_path / "cache")}
        tpu = tpu_host(V3, 1, {**environment, **more})
        tpu.name = "CPU"
        return tpu

    monkeypatch.setattr(devices, "detect", detect)
    # Those two devices cannot reach each other.
    monkeypatch.setenv("XLA_DASH_SKIP_PATCHES", "same-initial-weights,refuse-unrelated-replicas")


@pytest.mark.parametrize(
    ("chip", "count", "variables", "allowed"),
    [
        (V5E, 8, {}, [1, 8]),
        (V5E, 1, {}, [1]),
        (V3, 4, {}, [1, 8]),
        (V5E, 8, {"TPU_PROCESS_BOUNDS": "2,2,1"}, [1, 4]),
    ],
)
def test_replica_counts(chip, count, variables, allowed):
    tpu = tpu_host(chip, count, variables)
    assert tpu.replica_counts() == allowed
    assert devices.resolve_nprocs(tpu, "all", False) == devices.resolve_nprocs(tpu, None, True) == allowed[-1]
    assert devices.resolve_nprocs(tpu, None, False) == 1
    with pytest.raises(XlaDashError, match="--nprocs 2 is not possible here"):
        devices.resolve_nprocs(tpu, 2, False)


def test_an_unknown_device_is_refused():
    with pytest.raises(XlaDashError, match="PJRT_DEVICE is 'CUDA'"):
        devices.detect({"PJRT_DEVICE": "CUDA"})


def test_hbm_is_read_against_its_limit(monkeypatch):
    """The keys are those of GetMemoryInfo in `init_python_bindings.cpp`."""
    monkeypatch.setattr(
        MemoryGauge, "_ask_runtime", lambda _: {"bytes_used": 5, "bytes_limit": 16, "peak_bytes_used": 9}
    )
    gauge = tpu_host(V5E, 1).memory_gauge()
    assert (gauge.read(None, False, int), gauge.limit) == (5, 16)


THREADS = """
import os, sys, torch, torch_xla, xla_dash
def main(rank):
    model = torch.nn.Linear(4, 1).to(torch_xla.device())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4 + rank):
        model(torch.randn(2 + rank, 4).to(torch_xla.device())).sum().backward()
        optimizer.step(); optimizer.zero_grad(); torch_xla.sync(); xla_dash.log(rank=rank)
        if step == 2 and rank == 1: exec(sys.argv[1])
    kaggle = [os.environ.get(name) for name in ("TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID")]
    os.write(1, f"{os.getpid()} {kaggle[0]} {kaggle[1]}\\n".encode())
torch_xla.launch(main)
"""


def test_two_replicas_in_a_process_are_watched_apart(launched_like_a_tpu):
    kaggle = "TPU_PROCESS_ADDRESSES=local CLOUD_TPU_TASK_ID=0"
    run = xla_dash.run(f"{kaggle} {script(THREADS, prelude='')} pass")
    first, second = [line for line in run.output.splitlines() if line.endswith("None None")]
    assert first == second
    assert [rank.samples.array.tolist() for rank in run.record.ranks] == [[2] * 4, [3] * 5]
    assert [set(rank.values["rank"].y.array) for rank in run.record.ranks] == [{0}, {1}]
    assert not run.notes
    assert list(Path("cache/xla_dash").glob("tpu-*/rank-*/*"))
    # The CPU runtime has no memory figures, as a TPU's might not.
    assert run.summary["peak_device_bytes"] is None
    assert run.record.ranks[0].facts.device_memory_source.startswith("unavailable: ")


@pytest.mark.parametrize(("fault", "code"), [("{}[1]", "exception"), ("os.abort()", "crash")])
def test_a_replicas_death_ends_a_launch(launched_like_a_tpu, fault, code):
    assert code in codes(failed(script(THREADS, prelude=""), args=[fault]))


def test_hits_of_the_persistent_cache_are_not_compiles():
    """`xla_graph_executor.cpp` counts one as PersistentCacheHit. The CPU device's cache cannot be loaded."""
    run = xla_dash.run(script("torch_xla._XLAC._xla_increment_counter('PersistentCacheHit', 3); step()"))
    assert (run.summary["compiles"], run.summary["cache_hits"]) == (1, 3)


def test_a_busy_chip_is_refused_with_its_holders_name(launched_like_a_tpu):
    first = xla_dash.run(script("import time; time.sleep(60)", prelude=""), name="first", background=True)
    with pytest.raises(XlaDashError, match="TPU is busy with the run 'first'"):
        xla_dash.run("train.py")
    first.stop()
    write("proc/77/comm", "jax")
    Path("proc/77/fd").mkdir()
    Path("proc/77/fd/3").symlink_to("/dev/vfio/0")
    with pytest.raises(XlaDashError, match=r"held by process 77 \(jax\)"):
        xla_dash.run("train.py")
    assert len(xla_dash.runs()) == 1
    told = " ".join(
        doctor.conflicts(tpu_host(V5E, 1, {"TPU_NUM_DEVICES": "4"}), {"torch": "2.9", "torch-xla": "2.8"})
    )
    assert all(words in told for words in ("77 (jax)", "libtpu", "TPU_NUM_DEVICES", "needs torch 2.8"))


SPMD = """
import numpy, torch, torch_xla, torch_xla.runtime as xr, torch_xla.distributed.spmd as xs
xr.use_spmd()
mesh = xs.Mesh(numpy.arange(2), (2,), ("data",))
model = torch.nn.Linear(4, 1).to("xla"); optimizer = torch.optim.Adam(model.parameters())
for _ in range(4):
    rows = torch.ones(8, 4).to("xla"); xs.mark_sharding(rows, mesh, (None, None))
    model(rows).sum().backward(); optimizer.step(); optimizer.zero_grad(); torch_xla.sync()
"""


def test_an_spmd_script_runs_as_one_process(launched_like_a_tpu):
    path = script(SPMD, prelude="")
    with pytest.raises(XlaDashError, match="uses SPMD"):
        xla_dash.run(path, nprocs=2)
    run = xla_dash.run(path, nprocs="all", bucketing=True, steps=9)
    assert (run.settings.nprocs, run.steps) == (1, 4)
    assert None not in run.summary["loss"]
    assert run.notes == ["Bucketing does not pad under SPMD: a padded batch would lose its sharding."]


def test_a_pods_hosts_know_each_other():
    hosts = {"TPU_WORKER_HOSTNAMES": "a,b,c"}
    first, last = (outside.detect({**hosts, "TPU_WORKER_ID": n}, True, "out") for n in "02")
    assert (first.launch, first.parts, last.index) == (last.launch, 3, 2)
    assert outside.detect({**hosts, "TPU_WORKER_ID": "0"}, True, None) is None
