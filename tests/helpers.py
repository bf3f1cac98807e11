import json
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import xla_dash

WORKLOADS = Path(__file__).with_name("workloads")
TRANSFORMERS_4 = Path(sys.prefix, "transformers-4", "site-packages")

# The start of a script with a model and an optimizer on the device.
PRELUDE = """\
import torch, torch_xla
torch.manual_seed(0)
device = torch_xla.device()
model = torch.nn.Linear(4, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def step():
    loss = model(torch.randn(8, 4).to(device)).pow(2).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    torch_xla.sync()
    return loss
"""
# The end of a script that prints torch-xla's own counts.
COUNTS = """
import torch_xla.core.xla_model as xm, torch_xla.debug.metrics as met
xm.wait_device_ops()
print(met.metric_data("CompileTime")[0], met.counter_value("ExecuteComputation"))
"""


def script(body, prelude=PRELUDE, name="train.py"):
    Path(name).write_text(prelude + textwrap.dedent(body))
    return name


def train(workload, *args, **options):
    return xla_dash.run(WORKLOADS / f"{workload}.py", args=args, **options)


def reported(output):
    """What a workload said of itself, by rank."""
    lines = [line.partition("REPORT ")[2] for line in output.splitlines() if "REPORT " in line]
    return sorted(map(json.loads, lines), key=lambda report: report["rank"])


def bare(workload, *args):
    command = [sys.executable, WORKLOADS / f"{workload}.py", *args]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return reported(done.stdout)[0]


def weights(run, rank=0):
    return np.array(reported(run.output)[rank]["weights"])


def losses(run):
    return np.array(run.summary["loss"], dtype=float)


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def codes(run):
    return {finding.code for finding in run.findings}


def found(run, code):
    [finding] = [finding for finding in run.findings if finding.code == code]
    return finding


def marked_line(source):
    return 1 + source[: source.index("# here")].count("\n")


def failed(*args, **options):
    with pytest.raises(xla_dash.RunFailed) as caught:
        xla_dash.run(*args, **options)
    return caught.value.run


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"{content}\n")
    return Path(path)
