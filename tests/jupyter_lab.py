"""Drives a JupyterLab of our own, on loopback, in Chromium."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import nbformat
from helpers import until
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=90_000)


COLAB = Path(sys.prefix, "colab", "site-packages")


class Lab:
    OUTPUTS = ".jp-OutputArea"

    def __init__(self, page, address, token, root):
        self.page, self._address, self._token, self._root = page, address, token, root
        self.status = page.locator(".xd-status").last
        self.rows = page.locator(".xd-table").last.locator("tbody tr")

    @classmethod
    @contextlib.contextmanager
    def visit(cls, server):
        browser, address, token, root = server
        page = browser.new_page(viewport={"width": 1400, "height": 1200})
        page.set_default_timeout(90_000)
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        yield (visiting := cls(page, address, token, root))
        page.screenshot(path="last.png")
        visiting.shut_down()
        page.close()
        assert not [url for url in requested if url.startswith("http") and not url.startswith(address)]

    def open(self, *cells):
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, "test.ipynb")
        self._run_all(Path("test.ipynb").absolute().relative_to(self._root))

    def shut_down(self):
        self.page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")

    def _run_all(self, path):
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
        return self.page.locator(self.OUTPUTS).get_by_role("button", name=name, exact=True).last

    def plot(self, expression):
        return self.page.evaluate(
            f"(plot => plot?.data && {expression})([...document.querySelectorAll('.xd-plot')].pop())"
        )

    def points(self):
        """For each panel, how many points each of its lines has."""
        found = {}
        for panel, count in (
            self.plot("plot.data.filter(line => line.meta).map(line => [line.meta[1], line.y.length])") or []
        ):
            found.setdefault(panel, []).append(count)
        return found

    def cell(self, row, column):
        columns = self.page.locator(".xd-table").last.locator("th").all_text_contents()
        return self.rows.nth(row).locator("td").nth(columns.index(column)).text_content().lstrip("⋯")

    def run_again(self, button="Run"):
        count = self.rows.count()
        self.button(button).click()
        expect(self.rows).to_have_count(count + 1)
        expect(self.status).to_contain_text("finished")


class ClassicNotebook(Lab):
    """Notebook 6.5, which runs Colab's ipywidgets 7."""

    OUTPUTS = ".output"

    def shut_down(self):
        self.page.evaluate("void Jupyter.notebook.session.delete()")

    def _run_all(self, path):
        self.page.goto(f"{self._address}/notebooks/{path}?token={self._token}")
        self.page.wait_for_function(
            "window.Jupyter?.notebook?.kernel?.info_reply?.status && Jupyter.notebook.kernel.widget_manager"
        )
        self.page.evaluate("Jupyter.notebook.execute_all_cells()")


def _lab_command(root, token):
    return [
        *("jupyterlab", "--expose-app-in-browser", f"--IdentityProvider.token={token}"),
        *(f"--ServerApp.root_dir={root}", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]


@contextlib.contextmanager
def serve(root, like_colab=False):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    home, token = root / f"jupyter-{port}", secrets.token_hex()
    folders = (
        "JUPYTER_CONFIG_DIR",
        "JUPYTER_RUNTIME_DIR",
        "JUPYTERLAB_SETTINGS_DIR",
        "JUPYTERLAB_WORKSPACES_DIR",
    )
    environment = {**os.environ, **{name: str(home / name) for name in folders}}
    command = _lab_command(root, token)
    if like_colab:
        command = ["notebook", f"--NotebookApp.token={token}", f"--notebook-dir={root}"]
        command += ["--NotebookApp.enable_mathjax=False"]
        paths = {"JUPYTER_PATH": COLAB / "share/jupyter", "JUPYTER_CONFIG_PATH": COLAB / "etc/jupyter"}
        environment |= {name: str(path) for name, path in {**paths, "PYTHONPATH": COLAB}.items()}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"]
    process = subprocess.Popen(
        [sys.executable, "-m", *command, *options], env=environment, stderr=subprocess.DEVNULL
    )

    def is_up():
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/api").status == 200
        except OSError:
            return False

    try:
        until(is_up)
        with sync_playwright() as playwright:
            installed = shutil.which("chromium") or shutil.which("google-chrome")
            yield (
                playwright.chromium.launch(executable_path=installed),
                f"http://127.0.0.1:{port}",
                token,
                root,
            )
    finally:
        process.terminate()
        process.wait()
