"""The dashboard, in real JupyterLab and a real browser."""

import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import nbformat
import pytest
from helpers import script, until
from playwright.sync_api import expect, sync_playwright

import xla_dash

pytestmark = pytest.mark.xdist_group("browser")
expect.set_options(timeout=90_000)


class Lab:
    def __init__(self, page, address, token, root):
        self.page, self._address, self._token, self._root = page, address, token, root
        self.status = page.locator(".xd-status").last
        self.rows = page.locator(".xd-table").last.locator("tbody tr")

    def open(self, *cells):
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, "test.ipynb")
        path = Path("test.ipynb").absolute().relative_to(self._root)
        workspace = secrets.token_hex(4)
        self.page.goto(f"{self._address}/lab/workspaces/{workspace}/tree/{path}?token={self._token}")
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
        )
        self.page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")

    def command(self, name, **args):
        self.page.evaluate(
            "([name, args]) => jupyterapp.commands.execute(name, args).then(() => {})", [name, args]
        )

    def button(self, name):
        return self.page.locator(".jp-OutputArea").get_by_role("button", name=name, exact=True).last

    def plot(self, expression):
        return self.page.evaluate(
            f"(plot => plot?.data && {expression})([...document.querySelectorAll('.xd-plot')].pop())"
        )

    def points(self):
        """For each panel, how many points each of its lines has."""
        found = {}
        for panel, count in self.plot("plot.data.map(line => [line.meta[1], line.y.length])") or []:
            found.setdefault(panel, []).append(count)
        return found

    def cell(self, row, column):
        columns = self.page.locator(".xd-table").last.locator("th").all_text_contents()
        return self.rows.nth(row).locator("td").nth(columns.index(column)).text_content()

    def run_again(self):
        count = self.rows.count()
        self.button("Run").click()
        expect(self.rows).to_have_count(count + 1)
        expect(self.status).to_contain_text("finished")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    home, root, token = (
        tmp_path_factory.mktemp("jupyter"),
        tmp_path_factory.getbasetemp(),
        secrets.token_hex(),
    )
    folders = (
        "JUPYTER_CONFIG_DIR",
        "JUPYTER_RUNTIME_DIR",
        "JUPYTERLAB_SETTINGS_DIR",
        "JUPYTERLAB_WORKSPACES_DIR",
    )
    options = [
        *("--no-browser", "--allow-root", "--expose-app-in-browser", "--ip=127.0.0.1", f"--port={port}"),
        *(f"--IdentityProvider.token={token}", f"--ServerApp.root_dir={root}", "--LabApp.news_url=None"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    environment = {**os.environ, **{name: str(home / name) for name in folders}}
    process = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], env=environment)

    def is_up():
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/api").status == 200
        except OSError:
            return False

    until(is_up)
    with sync_playwright() as playwright:
        installed = shutil.which("chromium") or shutil.which("google-chrome")
        yield playwright.chromium.launch(executable_path=installed), f"http://127.0.0.1:{port}", token, root
    process.terminate()
    process.wait()


@pytest.fixture
def lab(server):
    browser, address, token, root = server
    page = browser.new_page(viewport={"width": 1400, "height": 1200})
    page.set_default_timeout(90_000)
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    yield Lab(page, address, token, root)
    page.screenshot(path="last.png")
    page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
    page.close()
    assert not [url for url in requested if url.startswith("http") and not url.startswith(address)]


def test_the_demo_plots_live_and_each_toggle_works(lab):
    lab.open("%load_ext xla_dash\n%xla_dash demo -- --updates 30")
    expect(lab.status).to_contain_text("importing for")
    early = until(lambda: len(points := lab.points()) == 4 and points)
    until(lambda: all(lab.points()[panel][0] > early[panel][0] for panel in early))
    assert lab.cell(0, "Status") == "running"
    assert set(early) == {"host", "device", "compiles", "loss"}
    expect(lab.status).to_contain_text("finished")
    expect(lab.page.locator(".xd-finding")).to_contain_text("Turn on bucketing")
    expect(lab.page.locator(".xd-log")).to_contain_text("step 30: loss")
    hover = lab.plot("plot.data.find(line => line.meta[1] == 'compiles').text[0]")
    assert re.match(r"1 compile in [\d.]+ s, input_ids 16×\d+", hover)

    lab.page.get_by_label("bucketing").check()
    lab.run_again()
    until(lambda: all(len(lines) == 2 for lines in lab.points().values()))
    assert int(lab.cell(1, "Compiles")) < int(lab.cell(0, "Compiles")) / 4
    assert lab.cell(1, "Last loss") == lab.cell(0, "Last loss")

    lab.page.get_by_label("bf16").focus()
    lab.page.keyboard.press("Space")
    lab.run_again()
    assert lab.cell(2, "Settings") == "bucketing, bf16"
    fp32, bf16 = (run.summary["loss"] for run in xla_dash.runs()[1:])
    assert fp32 != bf16 == pytest.approx(fp32, abs=0.1)

    lab.page.get_by_label("bf16").uncheck()
    lab.page.get_by_label("nprocs").select_option("2")
    lab.run_again()
    assert (lab.cell(3, "Settings"), lab.cell(3, "Global batch")) == ("bucketing, fp32, nprocs 2", "16")
    assert xla_dash.runs()[3].summary["loss"] == pytest.approx(fp32, abs=1e-3)
    lab.button("ranks apart").click()
    until(lambda: len(lab.points()["loss"]) == 5)


def test_tune_sets_the_toggles(lab):
    lab.open("%load_ext xla_dash\n%xla_dash --steps 8 demo")
    expect(lab.status).to_contain_text("finished")
    lab.button("Tune").click()
    expect(lab.page.locator(".xd-messages")).to_contain_text("Recommended: ")
    advice = lab.page.locator(".xd-note").first.text_content().splitlines()[-1]
    for toggle in ("bucketing", "bf16"):
        expect(lab.page.get_by_label(toggle)).to_be_checked(checked=toggle in advice)
    lab.page.get_by_label("bucketing").check()
    lab.run_again()
    expect(lab.page.locator(".xd-plan .xd-edge").first).to_be_visible()
    expect(lab.button("Run")).to_be_enabled()


def test_stop_zoom_and_reload_while_the_cell_waits(lab):
    path = script("""
        import time, xla_dash
        print("<b>text</b>")
        while True:
            xla_dash.log(**{"<i>twice</i>": 2 * step().item()}); time.sleep(0.05)
        """)
    lab.open(f"%load_ext xla_dash\n%xla_dash --name '<img src=x>' {path}", "print('the next', 'cell')")
    until(lambda: lab.points().get("loss", [0])[0] > 20)
    expect(lab.page.locator(".xd-plot")).to_contain_text("<i>twice</i>")
    expect(lab.page.locator(".xd-log")).to_have_text("<b>text</b>")
    assert lab.cell(0, "Run") == "<img src=x>"

    box = lab.page.locator(".xd-plot .nsewdrag, .xd-plot .ewdrag").first.bounding_box()
    lab.page.mouse.move(box["x"] + 0.3 * box["width"], box["y"] + 40)
    lab.page.mouse.down()
    lab.page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 45, steps=5)
    lab.page.mouse.up()
    until(lambda: lab.plot("!plot.layout.xaxis.autorange"))
    zoomed, before = lab.plot("plot.layout.xaxis4.range"), lab.points()["loss"][0]
    until(lambda: lab.points()["loss"][0] > before + 20)
    assert lab.plot("plot.layout.xaxis.range") == zoomed
    assert zoomed[0] > 2
    lab.button("time").click()
    expect(lab.page.locator(".xd-plot")).to_contain_text("seconds")

    lab.command("docmanager:save")
    until(lambda: "widget-view" in Path("test.ipynb").read_text())
    lab.page.reload()
    reloaded = until(lambda: lab.points().get("host"))
    until(lambda: lab.points()["host"] != reloaded)
    lab.button("Stop").click()
    expect(lab.status).to_contain_text("stopped")
    expect(lab.button("Run")).to_be_enabled()


def test_stop_lets_the_next_cell_run_and_runs_reopen_after_a_restart(lab):
    path = script("while True: step()")
    lab.open(f"%load_ext xla_dash\n%xla_dash {path}", "print('the next', 'cell')")
    expect(lab.status).to_contain_text("training")
    lab.button("Stop").click()
    expect(lab.page.locator(".jp-OutputArea-output").last).to_contain_text("the next cell")
    expect(lab.status).to_contain_text("stopped")
    expect(lab.page.get_by_alt_text("Host RAM")).to_be_hidden()
    lab.command("docmanager:save")
    until(lambda: "train: stopped" in (saved := Path("test.ipynb").read_text()) and "image/svg+xml" in saved)

    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    lab.open("%load_ext xla_dash\n%xla_dash")
    until(lambda: len(lab.points()) == 4)
    assert (lab.cell(0, "Run"), lab.cell(0, "Status")) == ("train", "stopped")
    light = lab.plot("plot.layout.font.color")
    lab.command("apputils:change-theme", theme="JupyterLab Dark")
    until(lambda: lab.plot("plot.layout.font.color") != light)
    lab.command("apputils:change-theme", theme="JupyterLab Light")


def test_training_in_the_kernel_disables_the_toggles_and_still_stops(lab):
    lab.open(f"%load_ext xla_dash\n%xla_dash --here {script('while True: step()')}")
    expect(lab.status).to_contain_text("training")
    expect(lab.page.get_by_label("nprocs")).to_be_disabled()
    expect(lab.page.locator(".xd-controls")).to_contain_text("trains inside the kernel")
    lab.button("Stop").click()
    expect(lab.status).to_contain_text("stopped")
