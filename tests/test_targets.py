"""Every kind of target runs unchanged, and bad ones get a clear message."""

import importlib.metadata
import os
import threading
from pathlib import Path

import pytest
from helpers import PRELUDE, script, train

import xla_dash
from xla_dash import XlaDashError, settings, targets
from xla_dash.launch import start

ECHO = "import sys; print(__name__, sys.argv[1:])"


def test_a_script_gets_its_arguments_and_its_siblings():
    Path("my códe").mkdir()
    Path("my códe/sibling.py").write_text("WORD = 'found'")
    source = "\ufeffimport sys, sibling\r\nprint(sibling.WORD, __name__, sys.argv[1:])\r\n"
    Path("my códe/train.py").write_bytes(source.encode())
    run = xla_dash.run("my códe/train.py", args=["--bf16", "a b", 3])
    assert run.output == "found __main__ ['--bf16', 'a b', '3']\n"
    assert run.settings.bf16 is None


@pytest.mark.parametrize(
    "typed", ["-m pack.main x", "python3 -m pack x", "!python -u pack/main.py \\\n x  # why"]
)
def test_commands_as_people_type_them(typed):
    Path("pack").mkdir()
    for name in ("main", "__main__"):
        Path(f"pack/{name}.py").write_text(ECHO)
    assert xla_dash.run(typed).output == "__main__ ['x']\n"


def test_an_installed_command():
    assert xla_dash.run("pygmentize -V").output.startswith("Pygments version")


def test_edited_code_is_always_fresh():
    for word in ("old", "newer"):
        Path("helper.py").write_text(f"WORD = {word!r}")
        assert xla_dash.run(script("import helper; print(helper.WORD)", prelude="")).output == f"{word}\n"


def test_unseeded_runs_differ():
    path = script(
        "import numpy, random, torch; print(numpy.random.rand(), random.random(), torch.rand(1).item())", ""
    )
    first, second = (xla_dash.run(path).output.split() for _ in range(2))
    assert all(a != b for a, b in zip(first, second, strict=True))


def test_the_trainers_default_optimizer_works(without_patch):
    assert train("trainer", "classify", "--max_steps", "1").summary["total_steps"] == 1
    without_patch("unfused-optimizer")
    with pytest.raises(xla_dash.RunFailed, match="fused=True"):
        train("trainer", "classify", "--max_steps", "1")


def test_a_pretrained_model_trains(without_patch):
    path = script("""
        import transformers as hf
        hf.GPT2Model(hf.GPT2Config(n_layer=1, n_embd=12, vocab_size=9)).save_pretrained("saved")
        hf.AutoModel.from_pretrained("saved").to(device).train()
        """)
    assert xla_dash.run(path).status == "finished"
    without_patch("no-hub-kernels")
    with pytest.raises(xla_dash.RunFailed, match="Unsupported device type 'xla'"):
        xla_dash.run(path)


def test_an_exception_shows_the_targets_traceback_and_keeps_the_steps():
    with pytest.raises(xla_dash.RunFailed) as caught:
        xla_dash.run(script("for _ in range(3): step()\nmodel(torch.ones(2, 4).to(device), 'extra')"))
    run = caught.value.run
    assert (run.status, run.steps, len(run.summary["loss"])) == ("failed", 3, 3)
    assert None not in run.summary["loss"]
    assert "model(torch.ones(2, 4).to(device), 'extra')" in run.error
    assert "xla_dash/" not in run.error
    assert "runpy" not in run.error
    assert run.record.failure.line == PRELUDE.count("\n") + 2


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (
            "import argparse; argparse.ArgumentParser().parse_args(['--nope'])",
            "failed",
            "unrecognized arguments",
        ),
        ("import sys; sys.exit('no data')", "failed", "no data"),
        ("def broken(:", "failed", "SyntaxError"),
        ("import os; os.kill(os.getpid(), 9)", "killed", "SIGKILL"),
        ("import ctypes; ctypes.string_at(0)", "killed", r'(?s)train.py", line 1.*SIGSEGV'),
    ],
)
def test_other_bad_ends(body, status, message):
    with pytest.raises(xla_dash.RunFailed, match=message) as caught:
        xla_dash.run(script(body, prelude=""))
    assert caught.value.run.status == status


def trained_linear():
    import torch
    import torch_xla

    model = torch.nn.Linear(2, 1).to(torch_xla.device())
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    loss = model(torch.ones(1, 2).to("xla")).sum()
    loss.backward()
    optimizer.step()
    return model, loss


@pytest.fixture
def send_this_module():
    import sys

    import cloudpickle

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    yield
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


@pytest.mark.usefixtures("send_this_module")
class TestResults:
    def test_a_returned_model_comes_back_on_the_cpu(self):
        run = xla_dash.run(lambda: dict(zip(("model", "loss"), trained_linear(), strict=True)))
        result = xla_dash.load(run.path).result
        assert result["model"].weight.tolist() == [[-1, -1]]
        assert result["model"].weight.device.type == result["loss"].device.type == "cpu"
        assert not (run.path / "weights.pt").exists()

    @pytest.mark.parametrize("returned", [None, 0.5, "unsendable"])
    def test_a_model_that_would_vanish_is_kept(self, returned):
        import torch

        def forgetful():
            trained_linear()
            return threading.Lock() if returned == "unsendable" else returned

        run = xla_dash.run(forgetful)
        assert torch.load(run.path / "weights.pt")["weight"].tolist() == [[-1, -1]]
        assert str(run.path / "weights.pt") in run.notes[-1]
        if returned is None:
            assert run.result.weight.tolist() == [[-1, -1]]

    def test_a_saved_model_is_not_kept_twice(self):
        def careful():
            import torch_xla.core.xla_model as xm

            xm.save({"model": trained_linear()[0].state_dict()}, "mine.pt")
            return 1

        run = xla_dash.run(careful)
        assert not run.notes
        assert not (run.path / "weights.pt").exists()

    def test_a_model_survives_an_exception(self):
        with pytest.raises(xla_dash.RunFailed, match="ZeroDivisionError") as caught:
            xla_dash.run(lambda: (trained_linear(), 1 / 0))
        assert caught.value.run.result.weight.tolist() == [[-1, -1]]


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("trian.py", {}, "No such file: trian.py.*Did you mean train.py"),
        ("trian", {}, "not a file, an installed command or a function"),
        ("-m no_such_module", {}, "No module named 'no_such_module'"),
        ("torchrun train.py", {}, "pass --nprocs"),
        ("train.py 'open", {}, "Check its quotes"),
        ("", {}, "Nothing to run"),
        (3, {}, "A int cannot be trained"),
        ("train.py", {"bucketting": True}, "Did you mean bucketing"),
        ("train.py", {"nprocs": 0}, "whole number of 1 or more"),
        ("train.py", {"nprocs": 4096}, "not possible here.*Choose from 1, 2"),
        ("train.py", {"nprocs": 2, "here": True}, "--nprocs needs a process of its own"),
        ("train.py", {"memory_limit": "lots"}, "such as 512MB"),
        ("train.py", {"bf16": False, "bf16_weights": True}, "contradict"),
        ("train.py", {"out": "."}, "already holds other files"),
    ],
)
def test_bad_requests_name_the_cause_and_leave_nothing_behind(target, options, message):
    script("")
    with pytest.raises(XlaDashError, match=message):
        xla_dash.run(target, **options)
    assert os.listdir() == ["train.py"]  # noqa: PTH208


@pytest.mark.parametrize(
    ("versions", "message"),
    [
        ({"torch": "2.9.0"}, "torch-xla is not installed"),
        ({"torch": "2.8.0+cpu", "torch-xla": "2.9.0"}, r"torch==2\.9\.\*"),
    ],
)
def test_absent_or_mismatched_torch_xla(versions, message, monkeypatch):
    monkeypatch.setattr(start.provenance, "installed_versions", lambda: versions)
    with pytest.raises(XlaDashError, match=message):
        xla_dash.run(script(""))


def test_versions_are_recorded():
    versions = xla_dash.run(script("", prelude="")).summary["versions"]
    assert versions["torch-xla"] == importlib.metadata.version("torch-xla")


def test_options_end_at_the_target():
    words = targets.split_words(
        '--nprocs=2 --no_bf16 --memory-limit "1.5 GB" --name run#2 train.py --steps 5 # note'
    )
    parsed, rest = settings.parse(words, "test")
    assert parsed == settings.Settings(nprocs=2, bf16=False, memory_limit=3 * 2**29, name="run#2")
    assert rest == ["train.py", "--steps", "5"]
    with pytest.raises(XlaDashError, match="Did you mean --bucketing"):
        settings.parse(["--bucketting", "train.py"], "test")
