"""The run format, and what is drawn from it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import xla_dash
from xla_dash.record.schema import FORMAT_VERSION, Note
from xla_dash.record.writer import EventWriter
from xla_dash.views import thinning
from xla_dash.views.traces import RunTraces, Window

# Recorded by format 1. Every later release must open it whole.
FORMAT_1 = Path(__file__).with_name("runs") / "format-1"


@pytest.fixture
def copy():
    return Path(shutil.copytree(FORMAT_1, "run"))


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_format_opens_whole(version):
    run = xla_dash.load(FORMAT_1.with_name(f"format-{version}"))
    expected = json.loads(run.path.with_suffix(".json").read_text())
    summary = {**run.summary, "findings": [[f.code, f.file, f.line] for f in run.findings]}
    assert {name: summary[name] for name in expected} == expected
    assert not run.notes


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None)
@given(st.sampled_from(["rank-0.jsonl", "rank-1.jsonl", "host.jsonl"]), st.floats(0, 1))
def test_a_file_cut_at_any_byte_still_opens(copy, name, share):
    whole = (FORMAT_1 / name).read_bytes()
    (copy / name).write_bytes(whole[: int(share * len(whole))])
    run = xla_dash.load(copy)
    assert run.summary["steps"] == len(run.to_pandas()) <= 12
    assert run.status in ("finished", "killed")
    assert all(
        len(trace.steps) == len(trace.y) for trace in RunTraces(run).traces(True, Window("time", 1, 9))
    )
    (copy / name).write_bytes(whole)


def test_a_damaged_line_is_skipped_and_told(copy):
    path = copy / "rank-0.jsonl"
    path.write_bytes(b"\xff\x00 junk\n" + path.read_bytes())
    run = xla_dash.load(copy)
    assert (run.steps, run.notes) == (12, ["1 damaged line of this run could not be read."])


@pytest.mark.parametrize(
    ("content", "message"), [('{"format": 99}', "newer xla-dash"), ('{"form', "damaged")]
)
def test_a_manifest_that_cannot_be_read(copy, content, message):
    (copy / "run.json").write_text(content)
    with pytest.raises(xla_dash.XlaDashError, match=message):
        xla_dash.load(copy)
    assert xla_dash.runs(".") == []


def test_a_full_disk_ends_the_recording_quietly():
    writer = EventWriter(Path("/dev/full"), 0.0)
    writer.write(Note("lost"))
    assert writer.is_broken


def test_names_stay_text(copy):
    manifest = json.loads((copy / "run.json").read_text())
    (copy / "run.json").write_text(json.dumps({**manifest, "name": "<script>x</script>"}))
    html = xla_dash.compare(copy, FORMAT_1)._repr_html_()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html


@settings(deadline=None, max_examples=30)
@given(st.integers(1, 300_000), st.floats(0, 1), st.lists(st.floats(0, 1), max_size=8))
def test_thinning_is_bounded_and_keeps_a_one_step_spike(size, where, refreshes):
    values = np.random.default_rng(0).random(size)
    spike = int(where * (size - 1))
    values[spike] = 9
    thinner = thinning.Thinner()
    for share in sorted(refreshes):
        thinner.indices(values[: int(share * size)])
    kept = thinner.indices(values)
    assert len(kept) <= 2 * thinning.BINS + 2
    assert {0, spike, size - 1, values.argmin()} <= set(kept)
