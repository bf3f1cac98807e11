"""Each kind of fault is found on its line, its fix removes it, and finding it changes nothing."""

import json
import re
import textwrap
from pathlib import Path

import pytest
from helpers import COUNTS, codes, found, marked_line, script, train, until

import xla_dash
from xla_dash.cli import main

CASES = Path(__file__).with_name("cases")
# For each case: its finding, words of the message, and the edits that the finding's fix asks for.
EXPECTED = {
    "boolean_mask": ("shape-change", "indexing went from", {"[x[:, 0] > 0]": " * (x[:, :1] > 0)"}),
    "changing_length": ("shape-change", "4×5×32 to 4×6×32 (dimension 1)", {"5 + step": "16"}),
    "growing_ram": (
        "host-ram-growth",
        "Compiled graphs are 0%",
        {"kept.append(t": "kept[:] = (t", "000))": "000),)"},
    ),
    "moving_slice": (
        "value-in-graph",
        "`[24:32]` became `[32:40]`",
        {"32).to(device)": "32)", "+ 8]": "+ 8].to(device)"},
    ),
    "no_step_boundary": ("missing-step-boundary", "grows", {"print(step, loss.item())": "torch_xla.sync()"}),
    "stale_optimizer": ("stale-optimizer", "nothing trains", {"(64, 1))": "(64, 1)).to(device)"}),
    "truth_test": ("host-read", "cuts every step's graph", {"(count or 1.0)": "count.clamp(min=1)"}),
    "unlowered_op": (
        "cpu-fallback",
        "aten::median",
        {"32).to(device)": "32)", "x - x.median()": "(x - x.median()).to(device)"},
    ),
    "untied_weights": (
        "untied-weights",
        "`0.weight` and `1.weight`",
        {"# here": "\nmodel[1].weight = model[0].weight"},
    ),
}


def edited(source, edits):
    for old, new in edits.items():
        assert old in source
        source = source.replace(old, new)
    return source


@pytest.mark.parametrize("case", EXPECTED)
def test_a_case_is_found_on_its_line_and_its_fix_removes_it(case):
    code, words, edits = EXPECTED[case]
    source = (CASES / f"{case}.py").read_text()
    run = xla_dash.run(script(source, prelude=""))
    [finding] = run.findings
    assert (finding.code, run.notes) == (code, [])
    assert words in finding.message
    assert finding.file == str(Path("train.py").absolute())
    if "# here" in source:
        assert finding.line == marked_line(source)
    assert finding.source == source.splitlines()[finding.line - 1].strip()
    assert xla_dash.run(script(edited(source, edits), prelude="")).findings == []


def test_a_healthy_run_has_no_finding_and_is_never_traced():
    run = xla_dash.run(CASES / "healthy.py")
    assert (run.findings, run.record.ranks[0].traced_steps) == ([], [])


@pytest.mark.parametrize(
    "case", ["truth_test", "unlowered_op", "boolean_mask", "no_step_boundary", "growing_ram"]
)
def test_gathering_evidence_adds_no_graph(case):
    """Beside the same run with the inquiry switched off, since a bare Python would take seconds to start."""
    source = (CASES / f"{case}.py").read_text() + COUNTS
    off = "import xla_dash.worker.inquiry.tracing as t; t.Tracer.start = lambda _: False\n"
    traced, untraced = (xla_dash.run(script(source, prelude=prelude)) for prelude in ("", off))
    assert traced.record.ranks[0].traced_steps
    assert not untraced.record.ranks[0].traced_steps
    assert traced.output == untraced.output
    assert traced.summary["loss"] == untraced.summary["loss"]


START = """\
import time, numpy, torch, torch_xla, xla_dash
from torch import nn
torch.manual_seed(0)
device = torch_xla.device()
def update(loss):
    loss.backward()
    optimizer.step(); optimizer.zero_grad(); torch_xla.sync()
"""
MODEL = "model = nn.Linear(8, 8).to(device); optimizer = torch.optim.SGD(model.parameters(), lr=0.01)\n"
BATCH = "torch.randn(4, 8).to(device)"
# Other ways to make each fault: the code, the source, and the edits that fix it.
OTHERS = {
    "rows": (
        "shape-change",
        MODEL
        + """
        def fetch(step):
            return torch.ones(2 + step, 8, device=device)  # here
        for step in range(8): update(model(fetch(step)).sum())
        """,
        {"2 + step": "9"},
    ),
    "roll": (
        "value-in-graph",
        MODEL
        + f"""
        for step in range(10):
            shifted = model({BATCH}).triu(diagonal=step - 4)  # here
            update(shifted.sum())
        """,
        {".triu(diagonal=step - 4)": " * torch.ones(4, 8).triu(step - 4).to(device)"},
    ),
    "branch": (
        "value-in-graph",
        MODEL
        + f"""
        for step in range(10):
            hidden = model({BATCH})
            for depth in range(step):
                hidden = hidden.tanh()  # here
            update(hidden.sum())
        """,
        {
            "range(step)": "range(10)",
            "hidden.tanh()": "torch.where(torch.tensor(depth < step).to(device), hidden.tanh(), hidden)",
        },
    ),
    "tolist": (
        "host-read",
        MODEL
        + f"""
        for step in range(30):
            scores = model({BATCH}); update(scores.sum())
            seen = scores.tolist()  # here
        """,
        {"seen =": "if step % 20 == 0: seen ="},
    ),
    "print": (
        "host-read",
        MODEL
        + f"""
        for step in range(8):
            loss = model({BATCH}).sum()
            print(loss)  # here
            update(loss)
        """,
        {"print(loss)": "xla_dash.log(shown=loss)"},
    ),
    "mode": (
        "cpu-fallback",
        MODEL
        + f"""
        for step in range(8):
            common = {BATCH}.mode().values  # here
            update(model({BATCH}).sum() * common.sum())
        """,
        {".to(device).mode().values": ".mode().values.to(device)"},
    ),
    "micro-batches": (
        "missing-step-boundary",
        MODEL
        + f"""
        for step in range(3):
            for _ in range(4):
                model({BATCH}).sum().backward()  # here
            optimizer.step(); optimizer.zero_grad(); torch_xla.sync()
        """,
        {"  # here": "; torch_xla.sync()"},
    ),
    "stale head": (
        "stale-optimizer",
        f"""
        body, head = nn.Linear(8, 8).to(device), nn.Linear(8, 2)
        optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()])  # here
        model = nn.Sequential(body, head).to("xla")
        for step in range(3): update(model({BATCH}).sum())
        """,
        {"(8, 2)": "(8, 2).to(device)"},
    ),
    "twin layers": (
        "untied-weights",
        f"""
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)); model[1].bias = model[0].bias
        def prepare(module):
            module.to(device=device)  # here
        prepare(model)
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(3): update(model({BATCH}).sum())
        """,
        {"  # here": "; module[1].bias = module[0].bias"},
    ),
    "cpu": (
        "not-on-xla",
        "device = 'cpu'\n"
        + MODEL
        + f"""
        for step in range(3):
            loss = model({BATCH}).sum()  # here
            update(loss)
        """,
        {"'cpu'": "torch_xla.device()"},
    ),
    "overflow": (
        "bad-loss",
        MODEL.replace("0.01", "1e9")
        + f"""
        for step in range(8):
            model({BATCH}).pow(2).sum().backward()  # here
            optimizer.step(); optimizer.zero_grad(); torch_xla.sync()
        """,
        {"1e9": "0.01"},
    ),
    "rounding": (
        "bad-loss",
        f"""
        model = nn.Linear(8, 64).to(device, torch.bfloat16)
        optimizer = torch.optim.Adam(model.parameters(), 1e-5)
        for step in range(8):
            model({BATCH}.to(model.weight.dtype)).sum().backward()
            optimizer.step()  # here
            optimizer.zero_grad(); torch_xla.sync()
        """,
        {", torch.bfloat16": ""},
    ),
    "slow rows": (
        "input-bound",
        MODEL
        + """
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 48
            def __getitem__(self, index): time.sleep(0.02); return torch.randn(8)
        for rows in torch.utils.data.DataLoader(Rows(), 4):  # here
            update(model(rows.to(device)).sum())
        """,
        {"DataLoader(Rows()": "DataLoader([Rows()[n] for n in range(48)]"},
    ),
    "slow collator": (
        "input-bound",
        MODEL
        + """
        from torch_xla.distributed.parallel_loader import MpDeviceLoader
        def collate(rows): time.sleep(0.06); return torch.stack(rows)
        loader = torch.utils.data.DataLoader(torch.randn(160, 8), 4, collate_fn=collate)
        for rows in MpDeviceLoader(loader, device):  # here
            update(model(rows).sum())
        """,
        {"time.sleep(0.06); ": ""},
    ),
    "arrays": (
        "host-ram-growth",
        MODEL
        + f"""
        history = {{}}
        for step in range(60):
            history[step] = numpy.ones(2**20)  # here
            update(model({BATCH}).sum()); time.sleep(0.02)
        """,
        {"history[step]": "history[0]"},
    ),
}


def dedented(source):
    head, _, body = source.partition("\n        ")
    return START + head + "\n" + textwrap.dedent("        " + body)


@pytest.mark.parametrize("name", OTHERS)
def test_another_case_of_each_kind(name):
    code, source, edits = OTHERS[name]
    source = dedented(source)
    run = xla_dash.run(script(source, prelude=""))
    assert [(f.code, f.line) for f in run.findings] == [(code, marked_line(source))]
    assert not run.notes
    assert xla_dash.run(script(edited(source, edits), prelude="")).findings == []


def test_ordinary_habits_are_not_faults():
    source = dedented(
        MODEL
        + """
        import torch_xla.core.xla_model as xm
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 5))
        for step in range(40):
            loss = model(torch.randn(3 if step % 13 == 12 else 4, 8).to(device)).sum()
            xm.add_step_closure(lambda value: value.item(), (loss,))
            if step % 4 == 3: print(loss.item())
            update(loss); schedule.step()
            if step % 10 == 9:
                with torch.no_grad(): print(model(torch.randn(step, 8).to(device)).mean().item())
        """
    )
    assert xla_dash.run(script(source, prelude="")).findings == []


def test_findings_are_ranked_live_and_the_same_in_every_view(capsys):
    source = dedented(
        MODEL
        + """
        for step in range(10**6):
            loss = model(torch.randn(2 + min(step, 9), 8).to(device)).sum()
            update(loss); loss.item()
        """
    )
    run = xla_dash.run(script(source, prelude=""), background=True)
    until(lambda: len(run.findings) == 2 and run.findings[0].line)
    findings = run.stop().findings
    assert [finding.seconds for finding in findings] == sorted((f.seconds for f in findings), reverse=True)
    main(["report", str(run.path)])
    text = capsys.readouterr().out
    main(["report", str(run.path), "--json"])
    listed = json.loads(capsys.readouterr().out)["findings"]
    assert all(str(finding) in text for finding in findings)
    assert [(f["code"], f["line"], f["source"]) for f in listed] == [
        (f.code, f.line, f.source) for f in findings
    ]


def test_a_stock_trainers_faults_go_with_the_toggle_that_they_name():
    args = (
        "trainer",
        "classify",
        "--rows",
        "120",
        "--per_device_train_batch_size",
        "4",
        "--gradient_accumulation_steps",
        "4",
    )
    stock = train(*args)
    assert {"shape-change", "host-read", "missing-step-boundary"} <= codes(stock)
    for code in ("shape-change", "host-read", "missing-step-boundary"):
        assert found(stock, code).source == "result = trainer.train()"
        assert found(stock, code).toggles == {"bucketing": True}
    assert re.match(r"transformers/\w*mask\w*_utils.py:\d+", found(stock, "host-read").library)
    assert train(*args, bucketing=True).findings == []


TRAINER = """\
import time, torch, transformers as hf
from torch import nn
kept = []
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.calls = 0
    def forward(self, x):
        self.calls += 1
        hidden = self.second(self.first(x))
        FAULT
        return {"loss": hidden.pow(2).mean()}
model, more, optimizer, collate = Net(), {}, None, hf.default_data_collator
SETUP
quiet = dict(report_to="none", save_strategy="no", disable_tqdm=True, dataloader_pin_memory=False)
args = hf.TrainingArguments("out", per_device_train_batch_size=2, num_train_epochs=1, **quiet, **more)
rows = [{"x": torch.randn(8)} for _ in range(2 * STEPS)]
trainer = hf.Trainer(model, args, collate, rows, optimizers=(optimizer, None))
trainer.train()
"""
IN_TRAINER = {
    "value-in-graph": ("hidden = hidden.triu(-self.calls)", "", 10, "hidden.triu"),
    "host-read": ("hidden = hidden / hidden.max().item()", "", 8, ".item()"),
    "cpu-fallback": ("hidden = hidden - hidden.detach().median()", "", 8, "median"),
    "bad-loss": ("hidden = hidden / 0", "", 3, "trainer.train()"),
    "host-ram-growth": ("kept.append(torch.ones(2**21)); time.sleep(0.02)", "", 60, "kept.append"),
    "untied-weights": ("", "model.second.weight = model.first.weight", 3, "hf.Trainer("),
    "not-on-xla": ("", "", 3, "trainer.train()"),
    "input-bound": (
        "",
        "collate = lambda rows: time.sleep(0.1) or hf.default_data_collator(rows)",
        40,
        "trainer.train()",
    ),
}


@pytest.mark.parametrize("code", IN_TRAINER)
def test_the_same_faults_inside_a_trainer(code):
    fault, setup, steps, blamed = IN_TRAINER[code]
    source = TRAINER.replace("FAULT", fault).replace("SETUP", setup).replace("STEPS", str(steps))
    opt_out = "import os; os.environ['USE_TORCH_XLA'] = '0'\n" if code == "not-on-xla" else ""
    [finding] = xla_dash.run(script(source, prelude=opt_out)).findings
    assert finding.code == code
    assert blamed in finding.source


def test_lost_updates_name_the_toggle_that_keeps_them():
    run = xla_dash.run("-m xla_dash.lessons.bf16", steps=6, bf16_weights=True)
    assert found(run, "bad-loss").toggles == {"bf16": True, "bf16_weights": False}
    assert xla_dash.run("-m xla_dash.lessons.bf16", steps=6, **found(run, "bad-loss").toggles).findings == []
