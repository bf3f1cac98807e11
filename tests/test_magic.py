"""The magic, in a real kernel."""

import textwrap
import time
from pathlib import Path

import nbclient
import nbformat
import pytest
from helpers import PRELUDE, WORKLOADS, script, until
from jupyter_client.manager import start_new_kernel

pytestmark = pytest.mark.xdist_group("kernel")


class Kernel:
    def __init__(self):
        self.manager, self.client = start_new_kernel()

    def __call__(self, code):
        """What the cell printed, then its error, if any."""
        shown = []

        def collect(message):
            content = message["content"]
            shown.append(content.get("text", "") + "\n".join(content.get("traceback", [])))

        self.client.execute_interactive(textwrap.dedent(code).lstrip("\n"), output_hook=collect, timeout=300)
        return "".join(shown).strip()


@pytest.fixture(scope="module")
def shared_kernel():
    started = Kernel()
    assert started("%load_ext xla_dash") == ""
    yield started
    started.client.stop_channels()
    started.manager.shutdown_kernel()


@pytest.fixture
def kernel(shared_kernel, tmp_path):
    shared_kernel(f"import os, sys, threading, xla_dash; os.chdir({str(tmp_path)!r})")
    return shared_kernel


NOTEBOOK = """
import torch, torch_xla
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)
    def forward(self, x):
        return self.layer(x)
DATA = torch.ones(3, 8, 4)
def fit(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for x in DATA:
        model(x.to("xla")).pow(2).mean().backward()
        optimizer.step(); optimizer.zero_grad(); torch_xla.sync()
    return model
"""


def test_a_function_sees_the_notebook_and_its_model_comes_back(kernel):
    kernel(NOTEBOOK + "RATE = 0.1\ndef train(): return fit(Net().to('xla'))")
    assert kernel("name = 'mine'\nrun = %xla_dash --name $name --steps={2 + 3} train") == ""
    printed = kernel("""
        print(run.name, run.steps, type(run.result) is Net, run.result.layer.weight.device)
        print(torch_xla._XLAC._xla_runtime_is_initialized())
        """)
    assert printed == "mine 3 True cpu\nFalse"


def test_a_cell_sees_the_notebook_and_helpers_see_the_cell(kernel):
    kernel(NOTEBOOK + "RATE = 'stale'; model = threading.Lock()")
    assert kernel("%%xla_dash --bf16\nRATE = 0.1\nmodel = Net().to('xla')\nfit(model);\nprint('done')") == ""
    assert kernel(
        "print(_.steps, _.output.strip(), type(_.result).__name__, 'weights.pt' in _.notes[0])"
    ) == ("3 done Net True")


def test_tracebacks_show_the_cells_lines(kernel):
    kernel("def helper():\n    return 1 / 0  # in the helper")
    shown = kernel("%%xla_dash\n\nx = 1\nhelper()  # in the cell")
    assert shown.startswith("RunFailed")
    assert 'File "<this cell>", line 4' in shown
    assert 'File "Cell In[' in shown
    assert "# in the cell" in shown
    assert "# in the helper" in shown


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("%xla_dash uses_lock", "`guard` (a lock) cannot be sent"),
        ("%%xla_dash\nuses_lock()", "`guard` (a lock) cannot be sent"),
        ("%xla_dash uses_lok", "Did you mean uses_lock?"),
        ("%xla_dash guard", "is a lock, not a function"),
        ("%xla_dash --bf61 uses_lock", "Did you mean --bf16?"),
        ("%%xla_dash\n!ls", "only the kernel can run"),
        ("%%xla_dash\nfor", "Line 2 of the cell"),
        ("%%xla_dash train.py\npass", "use %xla_dash with one %"),
    ],
)
def test_bad_input_gets_one_line(kernel, code, message):
    kernel("guard = threading.Lock()\ndef inner(): return guard\ndef uses_lock(): return inner()")
    shown = kernel(code)
    assert message in shown
    assert "\n" not in shown
    assert not Path("xla_dash_runs").exists()


def test_a_pasted_command_keeps_its_json_and_its_continued_lines(kernel):
    path = script("import sys; print(sys.argv[1:])", prelude="")
    kernel(f"""
        size = 8
        run = %xla_dash {path} --size $size --twice={{2 * size}} \\
            --betas '(0.9, 0.98)' --json '{{"beam":5}}'  # a comment
        """)
    expected = ["--size", "8", "--twice=16", "--betas", "(0.9, 0.98)", "--json", '{"beam":5}']
    assert kernel("print(run.output)") == str(expected)


def test_setup_leaves_an_installed_fairseq_alone(kernel):
    assert kernel("%xla_dash setup fairseq").startswith("fairseq is ready")


def test_help_lists_the_options(kernel):
    assert "--memory-limit SIZE" in kernel("%xla_dash --help")


def test_an_interrupt_stops_the_run_and_queued_cells_keep_their_order(kernel):
    import xla_dash

    path = script("while True: step()")
    kernel.client.execute(f"order = []\n%xla_dash --out run {path}", stop_on_error=False)
    until(lambda: Path("run/run.json").exists() and xla_dash.load("run").steps > 2)
    for number in range(3):
        kernel.client.execute(f"order.append({number})")
    time.sleep(0.5)
    kernel.manager.interrupt_kernel()
    assert kernel("print(order, xla_dash.load('run').status)") == "[0, 1, 2] stopped"


def test_training_in_the_kernel_leaves_no_patch_behind(kernel):
    """After the tests that need a kernel whose XLA runtime has not started."""
    kernel(PRELUDE + "step()")
    kernel("""
        import transformers
        def state():
            owners = (torch, torch.Tensor, torch.nn.Module, torch.autograd, torch_xla._XLAC)
            owners += (transformers.Trainer,)
            hooks = sys.modules["torch.optim.optimizer"]
            pending = len(hooks._global_optimizer_pre_hooks) + len(hooks._global_optimizer_post_hooks)
            names = ("save", "item", "__call__", "backward", "_xla_step_marker", "compute_loss", "train")
            return [vars(o).get(name) for o in owners for name in names], pending, list(sys.meta_path)
        before = state()
        """)
    printed = kernel("""
        with xla_dash.watch(bucketing=True, steps=4) as run:
            while True: step()
        print(run.status, run.steps, None in run.summary["loss"], state() == before)
        """)
    assert printed == "finished 4 False True"

    kernel("%%xla_dash --here\nkept = step()\n7")
    assert kernel("print(_.steps, _.result, kept.device.type)") == "1 7 xla"
    assert "ZeroDivisionError" in kernel("with xla_dash.watch() as run: 1 / 0")
    assert kernel("print(run.status, state() == before)") == "failed True"

    source = (WORKLOADS / "trainer.py").read_text().partition("result = trainer.train()")[0]
    assert "Error" not in kernel(
        f"sys.path.append({str(WORKLOADS)!r}); sys.argv = ['t', 'classify']\n{source}"
    )
    assert "Error" not in kernel("run = %xla_dash --bucketing trainer")
    assert kernel("print(run.settings.here, run.steps, run.result.global_step)") == "True 6 6"


def test_with_no_front_end_a_notebook_keeps_a_picture_and_a_summary():
    cell = nbformat.v4.new_code_cell("%load_ext xla_dash\n%xla_dash demo --steps 6")
    notebook = nbformat.v4.new_notebook(cells=[cell])
    nbclient.execute(notebook)
    stills = [
        o.data
        for cell in notebook.cells
        for o in cell.get("outputs", [])
        if "image/svg+xml" in o.get("data", {})
    ]
    assert "finished · step 6 of 6" in stills[0]["text/plain"]
    assert stills[0]["image/svg+xml"].count('stroke="#0072B2"') == 4


FAULTY_CELL = """\
import torch, torch_xla
model = torch.nn.Linear(4, 4).to("xla"); optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(8):
    loss = centred(model(torch.randn(2 + step, 4).to("xla"))).sum()
    if loss > 1e9: break
    loss.backward(); optimizer.step(); optimizer.zero_grad(); torch_xla.sync()
"""


@pytest.mark.parametrize("options", ["", "--here"])
def test_findings_name_the_cell_and_its_line(kernel, options):
    number = int(kernel("def centred(x):\n    return x - x.detach().median()\nprint(len(In) - 1)"))
    kernel(f"%%xla_dash {options}\n{FAULTY_CELL}")
    cell = f"Cell In[{number + 1}]" if options else "<this cell>"
    found = "sorted((f.code, f.file, f.line, f.source[:9]) for f in xla_dash.runs()[0].findings)"
    assert eval(kernel(f"print({found})")) == [
        ("cpu-fallback", f"Cell In[{number}]", 2, "return x "),
        ("host-read", cell, 6, "if loss >"),
        ("shape-change", cell, 5, "loss = ce"),
    ]
