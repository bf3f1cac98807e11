"""What watching adds to a step, beside four TensorBoard scalars, and how soon a rerun starts.

    python benchmarks/watching.py

Blocks of steps alternate between the arms in one process, so that the machine's drift hits them alike.
"""

import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["PJRT_DEVICE"] = "CPU"

import xla_dash

ROUNDS = 31
# Past the first steps, at which the findings' checks run more often than they go on to.
WARM_UP = 18


def make_step(layers: int):
    import torch
    import torch_xla

    device = torch_xla.device()
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(layers))).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    inputs = torch.randn(8, 16)

    def step(log=None):
        loss = model(inputs.to(device)).pow(2).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if log:
            log(loss)
        torch_xla.sync()

    return step


def cpu_a_step(step, count: int, *args) -> float:
    """Of the whole process: the recorder's and TensorBoard's threads count too."""
    import torch_xla.core.xla_model as xm

    for _ in range(WARM_UP):
        step(*args)
    xm.wait_device_ops()
    began = time.process_time()
    for _ in range(count):
        step(*args)
    xm.wait_device_ops()
    return (time.process_time() - began) / count


def overhead(layers: int, count: int) -> None:
    import torch_xla.core.xla_model as xm
    from torch.utils.tensorboard import SummaryWriter

    from xla_dash.launch.sampler import Sampler

    # In an ordinary run another process samples host RAM, at 3% of a core at most.
    Sampler.poll = lambda *_: None
    step, writer = make_step(layers), SummaryWriter("tensorboard")

    def scalars(loss):
        for name, value in (("loss", loss.item()), ("ram", 1.0), ("memory", 2.0), ("compiles", 3.0)):
            writer.add_scalar(name, value)

    bare, watched, logged = [], [], []
    for _ in range(ROUNDS):
        bare.append(cpu_a_step(step, count))
        with xla_dash.watch():
            watched.append(cpu_a_step(step, count) - bare[-1])
        logged.append(cpu_a_step(step, count, lambda loss: xm.add_step_closure(scalars, (loss,))) - bare[-1])
    base, ours, theirs = map(statistics.median, (bare, watched, logged))
    error = statistics.stdev(statistics.median(random.choices(watched, k=ROUNDS)) for _ in range(1000))
    print(
        f"{1e3 * base:.1f} ms step: watching adds {1e6 * ours:.0f} ± {1e6 * error:.0f} µs"
        f" ({ours / base:.1%}), TensorBoard {1e6 * theirs:.0f} µs; ratio {ours / theirs:.2f}"
    )


def starting() -> None:
    Path("first.py").write_text(
        "import torch_xla\nfrom transformers import Trainer\nimport time\nprint(time.time())"
    )

    def delay(start) -> float:
        began = time.time()
        return float(start().split()[-1]) - began

    cold = min(
        delay(lambda: subprocess.check_output([sys.executable, "first.py"], text=True)) for _ in range(3)
    )
    warm = statistics.median([delay(lambda: xla_dash.run("first.py").output) for _ in range(6)][1:])
    print(f"Past the imports: {warm:.2f} s on a rerun, {cold:.1f} s cold; {cold / warm:.0f}× sooner")

    def in_ipython(line: str) -> float:
        code = "import IPython, time; shell = IPython.InteractiveShell.instance(); began = time.time()"
        code += f"; shell.run_cell({line!r}); print(time.time() - began)"
        return min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3))

    ours, torch = in_ipython("%load_ext xla_dash"), in_ipython("import torch")
    print(f"%load_ext: {1e3 * ours:.0f} ms, import torch: {1e3 * torch:.0f} ms; ratio {ours / torch:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        starting()
        overhead(layers=2, count=300)
        overhead(layers=200, count=20)
