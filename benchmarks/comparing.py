"""Whether `compare --fail-slower 10` flags a planted 25% slowdown, and leaves identical runs alone.

python benchmarks/comparing.py
"""

import contextlib
import io
import os
import tempfile
import time

import xla_dash
from xla_dash.cli import main

ROUNDS = 6
# Over ten seconds, since a shared machine can run a fifth slower for a few.
STEPS = 1500


def train(planted: float) -> None:
    """Each step is followed by busy work that takes `planted` times as long as the step did."""
    import torch
    import torch_xla

    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(30))).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for step in range(STEPS):
        began = time.perf_counter()
        model(torch.randn(8, 16).to("xla")).pow(2).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        until = began + (1 + planted) * (time.perf_counter() - began)
        while step and time.perf_counter() < until:
            pass


def is_flagged(baseline: xla_dash.Run, other: xla_dash.Run) -> bool:
    with contextlib.redirect_stdout(io.StringIO()):
        return main(["compare", str(baseline.path), str(other.path), "--fail-slower", "10"]) == 1


if __name__ == "__main__":
    os.environ["PJRT_DEVICE"] = "CPU"
    flagged = {"identical": 0, "25% slower": 0}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for _ in range(ROUNDS):
            same, baseline, slow = (xla_dash.run(train, args=[planted]) for planted in (0, 0, 0.25))
            for name, run in zip(flagged, (same, slow), strict=True):
                flagged[name] += is_flagged(baseline, run)
                print(name, xla_dash.compare(baseline, run).contrasts[0].steady.describe("faster", "slower"))
    print(", ".join(f"{name}: {count} of {ROUNDS} flagged" for name, count in flagged.items()))
