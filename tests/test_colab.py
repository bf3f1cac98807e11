"""The dashboard under Colab's package versions, with Colab's habit of dropping what a thread sends."""

import pytest
from helpers import script, until
from jupyter_lab import ClassicNotebook, serve
from playwright.sync_api import expect

import xla_dash

pytestmark = pytest.mark.xdist_group("colab")

LIKE_COLAB = """
import threading, ipykernel, ipywidgets, plotly, IPython
session = get_ipython().kernel.session
def send(stream, message, *args, send=session.send, **kwargs):
    kind = message if isinstance(message, str) else message["msg_type"]
    is_update = kind in ("comm_msg", "update_display_data")
    if threading.current_thread() is threading.main_thread() or not is_update:
        return send(stream, message, *args, **kwargs)
session.send = send
print(*(module.__version__ for module in (ipykernel, ipywidgets, plotly, IPython)))
%load_ext xla_dash
"""


@pytest.fixture
def colab(tmp_path):
    with serve(tmp_path, like_colab=True) as server, ClassicNotebook.visit(server) as visiting:
        yield visiting


def test_plots_are_live_and_buttons_work_with_no_push_from_a_thread(colab):
    path = script("import time\nwhile True: step(); time.sleep(0.05)")
    colab.open(LIKE_COLAB, f"%xla_dash {path}", "print('the next', 'cell')")
    expect(colab.page.locator(".output").first).to_contain_text("6.17.1 7.7.1 5.24.1 7.34.0")

    def grows_then_stops(runs):
        early = until(lambda: len(losses := colab.points().get("loss", [])) == runs and losses[-1])
        until(lambda: colab.points()["loss"][-1] > early + 10)
        assert len(colab.points()) == 4
        colab.button("Stop").click()
        expect(colab.status).to_contain_text("stopped")
        expect(colab.button("Run")).to_be_enabled()

    grows_then_stops(runs=1)  # While its cell waits.
    expect(colab.page.locator(".output").last).to_contain_text("the next cell")
    colab.page.get_by_label("bucketing").check()
    colab.page.get_by_label("bf16").check()
    colab.button("Run").click()
    grows_then_stops(runs=2)  # With the kernel idle.
    assert colab.cell(1, "Settings") == "bucketing, bf16"
    with colab.page.expect_download() as saving:
        colab.button("CSV").click()
    assert saving.value.path().read_text().count("\n") == 1 + sum(run.steps for run in xla_dash.runs())
