"""tune's choices, on made-up records so that no test depends on a clock, and its command, on real ones."""

from pathlib import Path

import pytest
from helpers import WORKLOADS
from made_up import record_run

import xla_dash
from xla_dash import tuning
from xla_dash.cli import main
from xla_dash.settings import Settings


def recorded(settings, pace, loss, host_bytes):
    """Twenty steps, which without bucketing each compile."""
    compiles = [1] if settings.bucketing else range(1, 21)
    return record_run(
        settings.name, [pace] * 20, settings, compiles, loss=lambda *_: loss, host_bytes=host_bytes
    )


@pytest.mark.parametrize(
    ("bf16_loss", "host_bytes", "flags", "remark"),
    [
        (1.01, 10, "--bucketing --bf16 --nprocs 2", "at a global batch of 16"),
        (1.5, 10, "--bucketing --nprocs 2", "its loss is 1.5 against 1"),
        (1.01, 60, "--bucketing --bf16", "skipped, as it may need 120 B"),
    ],
)
def test_the_fastest_that_fits_and_agrees_is_recommended(bf16_loss, host_bytes, flags, remark, monkeypatch):
    monkeypatch.setattr("xla_dash.devices.cpu.Cpu.count", lambda _: 2)

    def trial(settings):
        return recorded(settings, *((0.03, bf16_loss) if settings.bf16 else (0.05, 1.0)), host_bytes)

    advice = tuning.tune(trial, Settings())
    assert advice.lines[-1] == f"Recommended: {flags}"
    assert remark in "\n".join(advice.lines)


def test_the_command_runs_trials_that_leave_checkpoints_alone(capsys):
    workload = [str(WORKLOADS / "trainer.py"), "causal", "--rows", "4000", "--save_strategy", "steps"]
    assert main(["tune", "--steps", "3", *workload, "--save_steps", "2"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert (lines[0], lines[-1][:12]) == ("Forecast for 500 steps:", "Recommended:")
    assert {run.steps for run in xla_dash.runs()} == {3}
    assert not list(Path("out").glob("*"))
    assert main(["tune", "-m", "json.tool", "missing"]) == 1
