"""`%xla_dash` and `%%xla_dash`."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from xla_dash.stored import Run

_PROG = "%xla_dash"
_USAGE = """\
Train on XLA with live plots of host RAM, device memory, compiles and loss.

%xla_dash                                 earlier runs, and a lesson to try
%xla_dash [options] train.py --lr 1e-4    a script, -m module or installed Python command
%xla_dash [options] train                 a function defined in the notebook
%%xla_dash [options]                      the cell's own code
%xla_dash trainer                         a Trainer that already exists; implies --here
%xla_dash xla_dash_runs/baseline          a run's folder, finished or still being written
%xla_dash [options] demo [LESSON]         a lesson's workload, which needs no download
%xla_dash doctor [--check]                the device, versions and known conflicts; a self-test
%xla_dash setup fairseq                   install fairseq beside the torch that is already here

It returns the Run, so `run = %xla_dash train` gives you `run.result`.
"""


def _help() -> str:
    from xla_dash.settings import make_parser

    return _USAGE + "\noptions:" + make_parser(_PROG).format_help().partition("options:")[2]


def register(shell: InteractiveShell) -> None:
    from IPython.core.magic import no_var_expand

    from xla_dash import devices
    from xla_dash.errors import XlaDashError
    from xla_dash.launch.provenance import installed_versions

    # Now, since a Trainer starts the device before it can be watched. A run reports any error.
    with contextlib.suppress(XlaDashError):
        devices.detect(os.environ).prepare_this_process(installed_versions())

    def xla_dash(line: str, cell: str | None = None) -> Run | None:
        return _run_magic(shell, line, cell)

    xla_dash.__doc__ = _help()
    shell.register_magic_function(no_var_expand(xla_dash), "line_cell")


def _expand(line: str, namespace: dict[str, Any]) -> str:
    """`$name` and `{expression}`. IPython's own expansion takes JSON for a format string, and garbles it."""

    def value(match: re.Match[str]) -> str:
        if name := match[1] or match[2]:
            return str(namespace.get(name, os.environ.get(name, match[0])))
        try:
            return str(eval(match[3], namespace))
        except Exception:
            return match[0]

    return re.sub(r"\$(\w+)|\$\{(\w+)\}|\{([^{}]+)\}", value, line)


def _run_magic(shell: InteractiveShell, line: str, cell: str | None) -> Run | None:
    # Imported here, so that `%load_ext` is instant.
    from xla_dash import api, doctor, fairseq_setup, settings, stored, targets
    from xla_dash.errors import XlaDashError
    from xla_dash.lessons import LESSONS
    from xla_dash.record import folder
    from xla_dash.views import default_viewer

    words = targets.split_words(_expand(line, shell.user_ns))
    if words[:1] == ["setup"] and words[1:]:
        fairseq_setup.setup(words[1:])
        return None
    if words[:1] == ["doctor"]:
        doctor.examine(words[1:])
        return None
    if words[:1] in (["-h"], ["--help"]):
        print(_help())
        return None
    options, rest = settings.parse_with_demo(words, _PROG)
    viewer = default_viewer(interactive=True)

    if cell is not None:
        if rest:
            raise XlaDashError(
                f"%%xla_dash runs the cell's own code. For {rest[0]}, use %xla_dash with one %."
            )
        # The blank lines keep a traceback's line numbers those of the cell.
        blank_lines = cell[: len(cell) - len(cell.lstrip())].count("\n")
        code = "\n" * (1 + blank_lines) + shell.transform_cell(cell)
        file = shell.compile.cache(code, len(shell.user_ns["_ih"]) - 1)
        return api.launch(lambda: targets.Cell(code, shell.user_ns, file), options, viewer)
    if not rest:
        demos = {name: settings.parse_with_demo(["demo", name], _PROG)[1] for name in LESSONS}
        lessons = {
            name: api.rerun_with(functools.partial(targets.resolve, demo)) for name, demo in demos.items()
        }
        viewer.show_earlier(options, lessons)
        return None
    if len(rest) == 1 and folder.is_run(Path(rest[0]).expanduser()):
        opened = stored.load(rest[0])
        viewer.show(opened, "This run was opened from its folder. Name its target to run it again.")
        return opened
    return api.launch(lambda: targets.resolve(rest, shell.user_ns), options, viewer)
