"""Host RAM: using less of it, seeing who holds it, and explaining a run that outgrows it."""

import contextlib
import json
import re
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest
import torch
from helpers import PRELUDE, WORKLOADS, codes, failed, found, script, until

import xla_dash
from xla_dash import ram_forecast
from xla_dash.launch import memory, sampler
from xla_dash.record.writer import EventWriter
from xla_dash.settings import Settings

MIB = 2**20
REPLICATED = """
import time, torch_xla.core.xla_model as xm
def step():
    model(torch.randn(8, 4).add(os.getpid() % 7).to(device)).pow(2).mean().backward()
    xm.optimizer_step(optimizer, barrier=True); optimizer.zero_grad()
"""
HOARDING = (
    "import os" + REPLICATED + "step()\nkept = torch.ones(2**27)\nfor _ in range(10): step(); time.sleep(0.1)"
)


def test_the_settings_that_an_overrun_suggests_then_finish():
    path = script(HOARDING)
    run = failed(path, nprocs=4, memory_limit="2.5GB")
    finding = found(run, "host-oom")
    assert "limit of 2.5 GiB, while the ranks were training" in finding.message
    assert "4 ranks (most of all rank" in finding.message
    assert finding.toggles == {"nprocs": 1}
    assert xla_dash.run(path, memory_limit="2.5GB", **finding.toggles).status == "finished"


PHASES = {
    "loading the model and data": "kept = torch.ones(2**29); time.sleep(9)",
    "moving the model to the device": """
        class Slow(torch.nn.Linear):
            def _apply(self, move): kept = torch.ones(2**29); time.sleep(9)
        Slow(1, 1).to(device)""",
    "evaluating": """
        step()
        with torch.no_grad(): model(torch.ones(1, 4).to(device)); time.sleep(0.5); kept = torch.ones(2**29)
        time.sleep(9)""",
    "saving a checkpoint": """
        class Large:
            def __reduce__(self): kept = torch.ones(2**29); time.sleep(9)
        step(); torch.save(Large(), "large.pt")""",
}


@pytest.mark.parametrize("phase", PHASES)
def test_an_overrun_names_its_phase(phase):
    run = failed(script(PHASES[phase], "import time\n" + PRELUDE), memory_limit="2GB")
    assert f"while rank 0 was {phase}." in found(run, "host-oom").message


@pytest.fixture
def cgroup():
    """A child of our own memory cgroup, capped at 1.5 GiB."""
    for parent in memory._cgroups(Path("/")):
        for name in ("memory.limit_in_bytes", "memory.max"):
            child = parent / f"xla_dash-test-{uuid.uuid4().hex}"
            if (parent / name).exists():
                try:
                    child.mkdir()
                    (child / name).write_text(str(1536 * MIB))
                    yield child
                    return
                except OSError:
                    pytest.skip("no memory cgroup can be made here")
                finally:
                    with contextlib.suppress(OSError):
                        until(lambda child=child: not (child / "cgroup.procs").read_text())
                        child.rmdir()
    pytest.skip("no memory cgroup here")


def test_under_a_real_cap_the_run_dies_and_the_kernel_lives(cgroup):
    kernel = f"""
import json, os, xla_dash
open({str(cgroup / "cgroup.procs")!r}, "w").write(str(os.getpid()))
try:
    xla_dash.run({script(HOARDING)!r}, nprocs=3)
except xla_dash.RunFailed as error:
    again = xla_dash.run("train.py", **error.run.findings[0].toggles)
    print(json.dumps([error.run.summary, again.status]))
"""
    summary, again = json.loads(subprocess.check_output([sys.executable, "-c", kernel]))
    [finding] = [finding for finding in summary["findings"] if finding["code"] == "host-oom"]
    assert "limit of 1.5 GiB, while the ranks were training. Rank" in finding["message"]
    assert (summary["status"], again) == ("killed", "finished")


def test_a_sigkill_with_memory_to_spare_is_not_called_an_overrun():
    run = failed(script("import os; step(); os.kill(os.getpid(), 9)"))
    assert codes(run) == {"killed"}
    assert "SIGKILL. Nothing shows that memory was short" in run.findings[0].message


def test_a_refused_allocation_is_an_overrun():
    assert found(failed(script("torch.ones(2**46)")), "host-oom").source == "torch.ones(2**46)"


def test_a_short_spike_and_each_kind_of_holder_are_seen():
    Path("neuronx-cc").write_text("import time; kept = b'x' * 2**27; print(flush=True); time.sleep(60)")
    run = xla_dash.run(
        script("""
        import subprocess, sys, time
        class Rows(torch.utils.data.IterableDataset):
            def __iter__(self):
                kept = torch.ones(2**26)
                while True: yield 1
        rows = iter(torch.utils.data.DataLoader(Rows(), num_workers=1)); next(rows)
        subprocess.Popen([sys.executable, "neuronx-cc"], stdout=-1).stdout.readline()
        step(); time.sleep(4)
        torch.ones(2**27)
        time.sleep(0.5)
        """)
    )
    holders = run.summary["peak_host_bytes_by_holder"]
    assert holders["data loaders"] > 256 * MIB > holders["compilers"] > 128 * MIB
    assert holders["rank 0"] > 512 * MIB
    assert holders["the kernel"] > 0
    phases = run.summary["peak_host_bytes_by_phase"]
    assert phases.pop("training") == run.summary["peak_host_bytes"] > max(phases.values()) + 400 * MIB


def test_the_notebooks_data_is_one_copy_for_all_replicas_and_stays_the_notebooks():
    data = torch.ones(2**27)
    rows = list(data.view(64, -1))

    def fit(rows):
        import time

        import torch_xla.core.xla_model as xm

        total = sum(float(row.sum()) for row in rows)
        rows[0][0] = 5
        xm.rendezvous("all have read it")
        time.sleep(2)
        return total

    small, large = (xla_dash.run(fit, args=[given], nprocs=4) for given in ([torch.ones(2)], rows))
    assert (large.result, data[0]) == (2**27, 1)
    assert 0.8 < (large.summary["peak_host_bytes"] - small.summary["peak_host_bytes"]) / data.nbytes < 1.2


MAPPER = """
import mmap, sys
with open("data", "rb") as file:
    print(flush=True); input()
    mapped = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | mmap.MAP_POPULATE, mmap.PROT_READ)
    print(flush=True); sys.stdin.read()
"""


@pytest.fixture
def mappers(tmp_path, monkeypatch):
    """A sampler of two processes, each of which maps the same 256 MiB when it is told to."""
    Path("data").write_bytes(bytes(256 * MIB))
    monkeypatch.setattr(sampler, "_FASTEST_PERIOD", 3600)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with (
        subprocess.Popen([sys.executable, "-c", MAPPER], **pipes) as first,
        subprocess.Popen([sys.executable, "-c", MAPPER], **pipes) as second,
        contextlib.closing(EventWriter(tmp_path / "host.jsonl", 0)) as writer,
    ):
        assert first.stdout.readline() == second.stdout.readline() == "\n"
        yield sampler.Sampler(writer, second.pid, dict, warm_parent=first.pid), first, second


def map_data(process):
    print(file=process.stdin)
    process.stdout.readline()


def test_a_file_mapped_while_processes_are_measured_counts_once(mappers, monkeypatch):
    watcher, first, second = mappers
    measure = psutil.Process.memory_full_info

    def measure_then_share(process):
        monkeypatch.setattr(psutil.Process, "memory_full_info", measure)
        found = measure(process)
        map_data(second)
        return found

    map_data(first)
    monkeypatch.setattr(psutil.Process, "memory_full_info", measure_then_share)
    watcher.poll()
    watcher.poll()
    assert 256 * MIB < watcher.peak < 300 * MIB


def test_a_newly_mapped_file_is_measured_at_once(mappers):
    watcher, first, _ = mappers
    watcher.poll()
    map_data(first)
    watcher.poll()
    assert 256 * MIB < watcher.peak < 300 * MIB


LOADING = """
import os, time, torch, torch_xla, torch_xla.core.xla_model as xm
model = torch.nn.Linear(2048, 2048); began = time.time()
until = time.process_time() + 0.4
while time.process_time() < until: pass
model.to("xla"); os.write(1, f"<{began} {time.time()}>".encode())
xm.rendezvous("moved")
"""


CHECKPOINT = """
import sys, psutil, torch, torch_xla
with torch.device("meta"):
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(8)))
weights = torch.load("weights.pt", mmap=True)
model.load_state_dict(weights, assign=True)
model.register_buffer("unusual", torch.ones(2**20).to(torch.float8_e4m3fn))
weights["3.weight"][: int(sys.argv[1])] += 1
model.to("xla")
mapped = sum(m.rss for m in psutil.Process().memory_maps() if m.path.endswith("weights.pt"))
print("found", mapped // 2**20, int(weights["3.weight"].sum()), int(model[3].weight.cpu().sum()))
"""


def test_a_mapped_checkpoint_is_freed_as_it_moves_and_keeps_its_values(without_patch):
    def move(edited_rows):
        run = xla_dash.run(script(CHECKPOINT, prelude=""), [str(edited_rows)])
        mapped_mib, on_host, on_device = map(int, run.output.split("found")[1].split()[:3])
        assert on_host == on_device == 2048 * (2048 + edited_rows)
        assert (run.summary["compiles"], run.summary["executions"], run.notes) == (0, 0, [])
        return mapped_mib

    torch.save({f"{layer}.weight": torch.ones(2048, 2048) for layer in range(8)}, "weights.pt")
    assert move(edited_rows=0) < 32
    assert move(edited_rows=100) >= 128
    without_patch("free-while-moving")
    assert move(edited_rows=0) >= 128


DROPPED = """
import psutil, torch, torch_xla
for dtype in (torch.float32, torch.bfloat16) * 3:
    torch.nn.Linear(4096, 8192, dtype=dtype).to("xla")
    print("holds", psutil.Process().memory_info().rss)
"""


def test_a_model_that_is_dropped_leaves_the_device():
    held = [
        int(size) for size in re.findall(r"holds (\d+)", xla_dash.run(script(DROPPED, prelude="")).output)
    ]
    assert len(held) == 6
    assert min(held[-2:]) < held[0] + 128 * MIB


def test_replicas_take_turns_to_load_and_move(without_patch):
    def overlap(run):
        (_, first_ended), (second_began, _) = sorted(
            tuple(map(float, times)) for times in re.findall(r"<(\S+) (\S+)>", run.output)
        )
        return first_ended - second_began > 0.2

    assert not overlap(xla_dash.run(script(LOADING, prelude=""), nprocs=2))
    without_patch("load-in-turns")
    assert overlap(xla_dash.run("train.py", nprocs=2))


def test_a_collective_between_loading_and_moving_is_no_deadlock():
    source = LOADING.replace("model.to(", "xm.rendezvous('built'); model.to(")
    assert xla_dash.run(script(source, prelude=""), nprocs=2).status == "finished"


def test_only_one_rank_gathers_a_trainers_checkpoint(without_patch):
    spy = script(
        """
        import os, runpy, sys, torch_xla
        gather = torch_xla._XLAC._xla_get_cpu_tensors
        def spy(tensors):
            if sys._getframe(1).f_code.co_name == "convert_fn":
                os.write(1, f"GATHER{os.environ['RANK']} ".encode())
            return gather(tensors)
        torch_xla._XLAC._xla_get_cpu_tensors = spy
        import transformers
        sys.argv.pop(0); sys.path.insert(0, os.path.dirname(sys.argv[0])); runpy.run_path(sys.argv[0])
        """,
        prelude="",
    )
    args = [WORKLOADS / "trainer.py", "classify", "--rows", "16", "--save_strategy", "epoch"]
    output = xla_dash.run(spy, args, nprocs=2).output
    assert ("GATHER0" in output, "GATHER1" in output) == (True, False)
    assert Path("out/checkpoint-1/model.safetensors").stat().st_size > 10_000
    without_patch("trainer-one-rank-gathers")
    assert "GATHER1" in xla_dash.run(spy, args, nprocs=2).output


def test_the_forecast_follows_the_toggles_and_says_what_would_fit():
    path = script(HOARDING)
    one, three = (xla_dash.run(path, nprocs=n, memory_limit="4GB") for n in (1, 3))
    foreseen = ram_forecast.forecast(one.record, three.settings)
    assert foreseen.bytes == pytest.approx(three.summary["peak_host_bytes"], rel=0.15)
    advice = ram_forecast.advise([one.record], Settings(nprocs=8, memory_limit=4 * 2**30), [1, 2, 4, 8])
    assert advice.endswith("more than the 4.0 GiB there is. With nprocs 4 it would fit.")
