"""Stop, trials, limits and deaths: the run always opens, and nothing is left running or overwritten."""

import contextlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from helpers import is_gone, script, train, until

import xla_dash
from xla_dash.launch import memory
from xla_dash.launch.output import OutputLog
from xla_dash.record import folder
from xla_dash.redaction import Redactor

FOR_EVER = """
import os, torch_xla.core.xla_model as xm
print("pid", os.getpid(), os.getppid())
while True:
    model(torch.randn(8, 4).to(device)).pow(2).mean().backward()
    xm.optimizer_step(optimizer, barrier=True); optimizer.zero_grad()
"""


def pids(run, column=1):
    return [int(line.split()[column]) for line in run.output.splitlines() if line.startswith("pid")]


@pytest.mark.parametrize("nprocs", [1, 2])
def test_stop_ends_at_a_step_and_leaves_no_process(nprocs):
    run = xla_dash.run(script(FOR_EVER), background=True, nprocs=nprocs)
    until(lambda: run.steps > 3)
    assert run.stop().status == "stopped"
    assert None not in run.summary["loss"]
    assert len(pids(run)) == nprocs
    assert all(map(is_gone, pids(run)))


def test_stop_reaches_a_target_that_is_still_loading():
    run = xla_dash.run(script("import time; print('loading'); time.sleep(600)", prelude=""), background=True)
    until(lambda: run.output)
    assert run.stop().status == "stopped"


def test_a_second_stop_kills_a_target_that_ignores_the_first():
    body = """
        import time
        while True:
            try: print("up"); time.sleep(9)
            except BaseException: print("ignored")
        """
    run = xla_dash.run(script(body, prelude=""), background=True)
    until(lambda: run.output)
    run.request_stop()
    until(lambda: "ignored" in run.output)
    assert run.stop().status == "stopped"


def test_stop_lets_a_save_finish():
    path = script("""
        import time
        class Slow:
            def __reduce__(self):
                print("saving"); time.sleep(2)
                return int, (7,)
        torch.save(Slow(), "slow.pt"); print("saved")
        while True: step()
        """)
    run = xla_dash.run(path, background=True)
    until(lambda: run.output)
    assert run.stop().output == "saving\nsaved\n"


@pytest.mark.parametrize("victim", ["owner", "supervisor", "parent"])
def test_workers_die_with_what_started_them(victim):
    owner = subprocess.Popen([sys.executable, "-m", "xla_dash", "run", "--out", "run", script(FOR_EVER)])
    until(Path("run/run.json").exists)
    run = xla_dash.load("run")
    until(lambda: run.steps > 3)
    [supervisor] = [
        p for p in psutil.Process(owner.pid).children() if "xla_dash.launch.supervisor" in p.cmdline()
    ]
    os.kill(
        {"owner": owner.pid, "supervisor": supervisor.pid, "parent": pids(run, 2)[0]}[victim], signal.SIGKILL
    )
    assert owner.wait() != 0
    until(lambda: run.status == "killed" and all(map(is_gone, [*pids(run), *pids(run, 2), supervisor.pid])))
    assert xla_dash.load("run").steps > 3


def test_a_memory_limit_ends_the_run():
    path = script(
        "import time\nkept = []\nfor _ in range(40): step(); kept.append(torch.ones(2**25)); time.sleep(.1)"
    )
    with pytest.raises(xla_dash.RunFailed, match=r"over its limit of 2\.0 GiB") as caught:
        xla_dash.run(path, memory_limit="2GB")
    assert caught.value.run.findings[0].code == "host-oom"


def test_a_containers_limit_beats_the_machines(tmp_path):
    for path, content in {
        "proc/self/cgroup": "0::/pod/kernel\n4:memory:/old\n",
        "sys/fs/cgroup/pod/kernel/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.max": "3000000\n",
        "sys/fs/cgroup/memory/old/memory.limit_in_bytes": "5000000\n",
    }.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(content)
    assert memory.host_limit(tmp_path) == 3_000_000
    Path("sys/fs/cgroup/pod/memory.max").unlink()
    assert memory.host_limit(tmp_path) == 5_000_000


SAVING = {
    "trial-torch-save": ("torch.save({}, 'saved'); torch.load('saved')", "saved"),
    "trial-save-pretrained": (
        "import transformers as t; t.GPT2Model(t.GPT2Config(n_layer=0, n_embd=12)).save_pretrained('saved')",
        "saved",
    ),
    "trial-accelerate-save": ("import accelerate; accelerate.Accelerator().save_state('saved')", "saved"),
}


@pytest.mark.parametrize("patch", SAVING)
def test_a_trial_stops_after_its_steps_and_saves_elsewhere(patch, without_patch):
    line, written = SAVING[patch]
    path = script(f"step()\n{line}\nwhile True: step()")
    run = xla_dash.run(path, steps=3)
    assert (run.status, run.steps) == ("finished", 3)
    assert not Path(written).exists()
    assert (run.path / "checkpoints" / written).exists()
    without_patch(patch)
    xla_dash.run(path, steps=3)
    assert Path(written).exists()


def test_a_trainers_trial_leaves_its_checkpoints_alone(without_patch):
    Path("out/checkpoint-1").mkdir(parents=True)
    args = ("trainer", "classify", "--save_strategy", "steps", "--save_steps", "2", "--save_total_limit", "1")
    run = train(*args, steps=3, bucketing=True)
    assert [path.name for path in Path("out").iterdir()] == ["checkpoint-1"]
    assert (run.path / "checkpoints/out/checkpoint-2/model.safetensors").exists()
    without_patch("trainer-own-checkpoints")
    train(*args, steps=3, bucketing=True)
    assert [path.name for path in Path("out").iterdir()] == ["checkpoint-2"]


def test_records_hold_no_secrets():
    secrets = ["hf_" + "a1" * 17, "flag-value-1", "variable-value-2"]
    path = script("import os, sys; print(sys.argv, os.environ['MY_API_KEY']); raise ValueError(sys.argv)", "")
    with pytest.raises(xla_dash.RunFailed) as caught:
        xla_dash.run(
            f"MY_API_KEY={secrets[2]} {path} {secrets[0]} --hub_token {secrets[1]} --max-tokens 512000"
        )
    written = "".join(file.read_text() for file in caught.value.run.path.iterdir())
    assert not [secret for secret in secrets if secret in written]
    assert "512000" in written


def test_output_is_bounded_and_a_split_secret_is_masked(tmp_path):
    log = OutputLog(tmp_path / "output.log", Redactor(["--token", "sesame-street"], {}), limit=100)
    for chunk in (b"open sesa", b"me-street \xc3", b"\xa9\n", *[b"flood\n"] * 50_000, b"the end"):
        log.add(chunk)
    log.close()
    text = (tmp_path / "output.log").read_text()
    assert text.startswith("open [redacted] é\n")
    assert text.endswith("the end")
    assert len(text) < 70_000


def test_runs_that_start_at_once_never_share_a_folder():
    def create(out):
        with contextlib.suppress(xla_dash.XlaDashError):
            return folder.create("train", out)[0]

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(create, [None] * 16))) == 16
        assert len(list(filter(None, pool.map(create, ["out"] * 16)))) == 1
