"""The `xla-dash` command."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Callable, Sequence

from xla_dash import __version__, api, fairseq_setup, settings, stored, targets, tuning
from xla_dash.comparison import compare
from xla_dash.errors import RunFailed, XlaDashError
from xla_dash.launch.start import start
from xla_dash.views import text
from xla_dash.views.terminal import Terminal


def _run(words: Sequence[str]) -> None:
    """train a script, -m module or installed command, with live progress"""
    options, rest = settings.parse_with_demo(words, "xla-dash run")
    if options.background:
        raise XlaDashError("A run ends with the command that started it. Drop --background and add `&`.")
    api.launch(lambda: targets.resolve(rest), options, Terminal())


def _demo(words: Sequence[str]) -> None:
    """train a small transformer that needs no download; takes the options of `run`"""
    _run(["demo", *words])


def _tune(words: Sequence[str]) -> None:
    """try the toggles in short trials (--steps, 20 unless given) and recommend the fastest"""
    options, rest = settings.parse_with_demo(words, "xla-dash tune")
    if options.here or options.background:
        raise XlaDashError(
            "Each trial needs a fresh process, and tune waits for it. Drop --here and --background."
        )
    finished: list[stored.Run] = []

    def trial(tried: settings.Settings) -> stored.Run:
        print(f"[xla-dash] trying {settings.describe(tried)}", file=sys.stderr, flush=True)
        finished.append(stored.Run(start(targets.resolve(rest), tried)))
        with contextlib.suppress(RunFailed):
            finished[-1].wait()
        return finished[-1]

    advice = tuning.tune(trial, options)
    print("\n".join(advice.lines))
    if advice.best is None:
        raise RunFailed(finished[-1])


def _report(words: Sequence[str]) -> None:
    """print a run's figures and findings"""
    parser = settings.Parser(prog="xla-dash report", description=_report.__doc__)
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args(words)
    run = stored.load(options.run)
    print(json.dumps(run.summary, allow_nan=False) if options.json else text.report(run))


def _compare(words: Sequence[str]) -> None:
    """print runs side by side"""
    parser = settings.Parser(prog="xla-dash compare", description=_compare.__doc__)
    parser.add_argument("first", metavar="A", help="the baseline's folder")
    parser.add_argument("others", metavar="B", nargs="+", help="another run's folder")
    options = parser.parse_args(words)
    print(compare(options.first, *options.others))


_COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    "run": _run,
    "demo": _demo,
    "tune": _tune,
    "report": _report,
    "compare": _compare,
    "setup": fairseq_setup.setup,
}


def _usage() -> str:
    commands = "".join(f"  {name:<9}{command.__doc__}\n" for name, command in _COMMANDS.items())
    return f"usage: xla-dash COMMAND ...\n\n{commands}\n`xla-dash COMMAND --help` gives a command's options."


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 1 if the run failed or was killed, 2 for a bad request, or 130 after an interrupt."""
    name, *words = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(f"xla-dash {__version__}" if name == "--version" else _usage())
        return 0
    try:
        if name not in _COMMANDS:
            raise XlaDashError(f"Unknown command {name!r}.{settings.suggest(name, _COMMANDS)}\n\n{_usage()}")
        _COMMANDS[name](words)
    except RunFailed:
        return 1  # The report has said why.
    except XlaDashError as error:
        print(f"xla-dash: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
