"""The lessons, the templates and the README's examples run as they are written."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest
from helpers import codes, script

import xla_dash

ROOT = Path(__file__).parents[1]
# For each notebook: the findings of each of its runs, in order.
LESSONS = {
    "quickstart": [{"shape-change"}, set(), set()],
    "recompiles": [{"value-in-graph"}, set(), set(), set()],
    "host_reads": [{"host-read", "cpu-fallback"}, set()],
    "host_ram": [{"host-oom"}, set(), set()],
    "bf16": [set(), set(), {"bad-loss"}],
    "fairseq": [set(), {"shape-change", "host-read"}, set(), set(), set()],
    "slowdown": [set(), set(), set()],
    "xlm_r_on_tpu": [set()],
    "fairseq_on_trainium": [set(), set()],
}


def execute(notebook):
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": "."}}).execute()


def test_every_notebook_is_listed():
    assert {re.sub(r"^\d-", "", path.stem) for path in ROOT.glob("notebooks/**/*.ipynb")} == LESSONS.keys()


@pytest.mark.parametrize("name", LESSONS)
def test_a_notebook_shows_what_it_says(name):
    [path] = [path for path in ROOT.glob("notebooks/**/*.ipynb") if re.fullmatch(rf"(\d-)?{name}", path.stem)]
    execute(nbformat.read(path, as_version=4))
    # Whether graphs add up to a trend depends on the compiler's flags.
    assert [codes(run) - {"host-ram-growth"} for run in xla_dash.runs()] == LESSONS[name]


def test_the_readmes_examples():
    script("for _ in range(3): step()")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    execute(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, blocks))))
    assert {run.status for run in xla_dash.runs()} == {"finished"}
    assert Path("report.html").exists()
