"""The dashboard, in real JupyterLab and a real browser."""

import re
from pathlib import Path

import pytest
from helpers import script, until
from jupyter_lab import Lab, serve
from playwright.sync_api import expect

import xla_dash

pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.getbasetemp()) as running:
        yield running


@pytest.fixture
def lab(server):
    with Lab.visit(server) as visiting:
        yield visiting


def test_the_demo_plots_live_and_each_toggle_works(lab):
    lab.open("%load_ext xla_dash\n%xla_dash demo -- --updates 30")
    expect(lab.status).to_contain_text("importing for")
    early = until(lambda: len(points := lab.points()) == 4 and points)
    until(lambda: all(lab.points()[panel][0] > early[panel][0] for panel in early))
    assert lab.cell(0, "Status") == "running"
    assert set(early) == {"host", "device", "compiles", "loss"}
    expect(lab.status).to_contain_text("finished")
    expect(lab.page.locator(".xd-finding").first).to_contain_text("Turn on bucketing")
    expect(lab.page.locator(".xd-log")).to_contain_text("step 30: loss")
    hover = lab.plot("plot.data.find(line => line.meta?.[1] == 'compiles').text[0]")
    assert re.match(r"1 compile in [\d.]+ s, input_ids 16×\d+", hover)

    expect(lab.page.locator(".xd-where").first).to_contain_text("logits = model(")
    assert "shape-change" in lab.plot("plot.layout.annotations.map(mark => mark.hovertext)")
    expect(lab.page.locator(".xd-controls")).to_contain_text("Host RAM forecast: about")
    lab.run_again("Rerun with --bucketing")
    expect(lab.page.get_by_label("bucketing", exact=True)).to_be_checked()
    expect(lab.page.locator(".xd-contrasts").first).to_contain_text("bucketing False → True")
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
        expect(lab.page.get_by_label(toggle, exact=True)).to_be_checked(checked=toggle in advice)
    lab.page.get_by_label("bucketing", exact=True).check()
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


def test_runs_are_downloaded_renamed_hidden_and_deleted(lab):
    lab.open("%load_ext xla_dash\n%xla_dash --steps 8")
    expect(lab.status).to_contain_text("No runs yet")
    lab.page.get_by_label("lesson").select_option("host_reads")
    lab.run_again()
    lab.run_again()
    expect(lab.page.locator(".xd-finding")).to_have_count(2)

    lab.button("Change host_reads").click()
    lab.page.get_by_label("Name", exact=True).fill("<b>first</b>")
    lab.page.keyboard.press("Enter")
    until(lambda: lab.cell(0, "Run") == "<b>first</b>")
    for label in ("CSV", "Markdown", "HTML"):
        with lab.page.expect_download() as saving:
            lab.button(label).click()
        saving.value.save_as(saving.value.suggested_filename)
    assert Path("host_reads-2.csv").read_text().count("<b>first</b>") == 8
    assert "cpu-fallback" in Path("host_reads-2.md").read_text()

    lab.button("Change <b>first</b>").click()
    lab.button("Hide").click()
    expect(lab.rows).to_have_count(1)
    assert [run.hidden for run in xla_dash.runs()] == [True, False]
    lab.button("Show 1 hidden").click()
    lab.button("Change host_reads #2").click()
    lab.button("Delete").click()
    lab.page.get_by_role("button", name="Delete it for good").click()
    until(lambda: [run.name for run in xla_dash.runs()] == ["<b>first</b>"])

    report = lab.page.context.browser.new_page(offline=True)
    requested, errors = [], []
    report.on("request", lambda request: requested.append(request.url.partition(":")[0]))
    report.on("pageerror", lambda error: errors.append(error))
    report.goto(Path("host_reads-2.html").absolute().as_uri())
    expect(report.locator(".xd-plot .scatterlayer .trace")).to_have_count(8)
    expect(report.locator(".xd-finding")).to_have_count(2)
    expect(report.locator("h1")).to_contain_text("<b>first</b>")
    report.get_by_role("button", name="time").click()
    expect(report.locator(".xd-plot")).to_contain_text("seconds")
    assert (set(requested) - {"blob", "data"}, errors) == ({"file"}, [])
    report.close()
