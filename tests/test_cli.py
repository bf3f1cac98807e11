import json
import subprocess
import sys

import pytest
from helpers import script

from xla_dash.cli import main

PROMISED = {"status", "settings", "steps", "seconds", "compiles", "compile_seconds", "peak_host_bytes"}
PROMISED |= {"peak_device_bytes", "loss", "findings"}


def test_the_demo_learns_and_reports(capsys):
    assert main(["demo", "--bucketing", "--out", "a"]) == 0
    shown = capsys.readouterr()
    assert "step 60: loss" in shown.out
    assert "[xla-dash] " in shown.err

    assert main(["report", "a", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report.keys() >= PROMISED
    assert (report["status"], len(report["loss"]), report["findings"]) == ("finished", 60, [])
    assert sum(report["loss"][-10:]) < 0.5 * sum(report["loss"][:10])

    assert main(["demo", "quickstart", "--steps", "4", "--out", "b"]) == 0
    assert main(["run", "--out", "a", "demo"]) == 2
    assert "already holds an earlier run" in capsys.readouterr().err
    assert main(["compare", "a", "b"]) == main(["report", "b"]) == 0
    assert "Turn on bucketing" in capsys.readouterr().out


def test_a_failed_run_exits_non_zero(capsys):
    assert main(["run", script("raise KeyError('lost')", prelude="")]) == 1
    shown = capsys.readouterr()
    assert "Traceback" in shown.out
    assert "failed: KeyError: 'lost'" in shown.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["reprot"], "Did you mean report"),
        (["report", "nowhere"], "not a run folder"),
        (["demo", "x"], "quickstart"),
    ],
)
def test_bad_requests(words, message, capsys):
    assert main(words) == 2
    assert message in capsys.readouterr().err


def test_viewing_imports_no_torch():
    code = "import sys, xla_dash.cli, xla_dash.magic, xla_dash.views.dashboard; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_the_doctor_reports_and_checks(capsys, monkeypatch):
    monkeypatch.setenv("XLA_SERVICE_TOKEN", "open-sesame")
    assert main(["doctor", "--check"]) == 0
    shown = capsys.readouterr().out
    assert all(words in shown for words in ("XLA's CPU device", "torch-xla 2.", "No known conflict"))
    assert "open-sesame" not in shown
    assert shown.count("\nok ") == 9
