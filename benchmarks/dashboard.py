"""The dashboard at a thousand and at a million steps, and its first paint beside FigureWidget's.

    python benchmarks/dashboard.py

The records are made up, since only their size matters; the reader, widget and browser are real.
"""

import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import msgspec
import numpy as np
from ipywidgets.widgets.widget import _remove_buffers

import xla_dash
from xla_dash.record import folder, schema
from xla_dash.record.writer import EventWriter
from xla_dash.views import dashboard

TESTS = Path(__file__).parents[1].absolute() / "tests"
sys.path.insert(0, str(TESTS))
# As a 10 ms step is recorded: a line every quarter of a second.
STEPS_A_LINE = 25
FIGURE_WIDGET = """
import numpy as np, plotly.graph_objects as go
from plotly.subplots import make_subplots
figure = go.FigureWidget(make_subplots(4, 1, shared_xaxes=True))
for row in range(1, 5):
    figure.add_scatter(y=np.random.rand(1000), row=row, col=1)
figure
"""


class Recording:
    def __init__(self, steps: int) -> None:
        self.path, _ = folder.create(str(steps), None)
        template = folder.read_manifest(TESTS / "runs/format-1")
        manifest = msgspec.structs.replace(
            template,
            settings=msgspec.structs.replace(template.settings, nprocs=1),
            owner=folder.identify(os.getpid()),
            started=time.time() - steps / 100,
        )
        folder.write_manifest(self.path, manifest)
        self._rank = EventWriter(self.path / schema.RANK_EVENTS.format(0), 0)
        self._host = EventWriter(self.path / schema.HOST_EVENTS.format(""), 0)
        self._rank.write(schema.Doing(0, "training"), schema.Compile(0.001, 1, 1.0, "training"))
        self._steps, self._spike = 0, steps // 3
        for _ in range(steps // STEPS_A_LINE):
            self.grow()

    def grow(self) -> None:
        steps = list(range(self._steps + 1, self._steps + STEPS_A_LINE + 1))
        self._steps, count = steps[-1], len(steps)
        losses = np.where(np.array(steps) == self._spike, 9, np.random.rand(count)).tolist()
        self._rank.write(
            schema.Steps(
                [step / 100 for step in steps], [8] * count, [256] * count, [2**30] * count, steps[-1]
            ),
            schema.Values("loss", steps, losses),
        )
        self._host.write(schema.HostMemory(steps[-1] / 100, 2**30 + np.random.randint(2**20)))


def kernel_cost(steps: int) -> float:
    recording = Recording(steps)

    def opened() -> dashboard.Dashboard:
        board = dashboard.Dashboard()
        board._follow = lambda: None
        with contextlib.redirect_stdout(None):
            board.show(xla_dash.load(recording.path), "a benchmark")
        return board

    began = time.perf_counter()
    board = opened()
    opening = time.perf_counter() - began
    tracemalloc.start()
    opened()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    costs = []
    for _ in range(20):
        recording.grow()
        began = time.process_time()
        board._refresh(snapshot=False)
        costs.append(time.process_time() - began)
    state, _, buffers = _remove_buffers(board._plots.get_state(["live", "words", "output"]))
    size = len(json.dumps(state)) + sum(map(len, buffers))
    [loss] = [trace for trace in board._plots.live[0]["traces"] if trace["panel"] == "loss"]
    print(
        f"{steps:,} steps: opens in {opening:.2f} s and {peak / 1e6:.0f} MB; a refresh takes"
        f" {1e3 * statistics.median(costs):.1f} ms and sends {size / 1e3:.0f} KB;"
        f" spike shown: {np.frombuffer(loss['y'], np.float32).max() == 9}"
    )
    return statistics.median(costs)


def first_paint() -> None:
    from jupyter_lab import Lab, serve

    cells = {
        "xla_dash": f"%load_ext xla_dash\n%xla_dash {Recording(1000).path}",
        "FigureWidget": FIGURE_WIDGET,
    }
    seconds = {name: [] for name in cells}
    with serve(Path.cwd()) as server:
        for name, cell in [*cells.items()] * 3:
            with Lab.visit(server) as lab:
                lab.open(cell)
                began = time.perf_counter()
                lab.page.locator(".scatterlayer .trace").first.wait_for(state="attached")
                seconds[name].append(time.perf_counter() - began)
    ours, theirs = map(statistics.median, seconds.values())
    print(f"From Run to lines: {ours:.2f} s, FigureWidget {theirs:.2f} s; ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        small, large = kernel_cost(1000), kernel_cost(1_000_000)
        print(f"A refresh at a million steps costs {large / small:.1f}× one at a thousand")
        first_paint()
