import json
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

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
