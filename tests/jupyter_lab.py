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


class Lab:
    def __init__(self, page, address, token, root):
        self.page, self._address, self._token, self._root = page, address, token, root
        self.status = page.locator(".xd-status").last
        self.rows = page.locator(".xd-table").last.locator("tbody tr")

    @staticmethod
    @contextlib.contextmanager
    def visit(server):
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


@contextlib.contextmanager
def serve(root):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    home, token = root / "jupyter", secrets.token_hex()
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
    process = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options], env=environment, stderr=subprocess.DEVNULL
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
