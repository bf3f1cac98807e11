"""The `xla-dash` command."""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import sys
from collections.abc import Callable, Sequence

from xla_dash import __version__, api, doctor, fairseq_setup, settings, stored, targets, tuning
from xla_dash.comparison import compare
from xla_dash.errors import RunFailed, XlaDashError
from xla_dash.launch.start import start
from xla_dash.lessons import LESSONS
from xla_dash.views import exports, text
from xla_dash.views.terminal import Terminal

# `git bisect run` leaves out a commit for which its command exits with this.
_BISECT_SKIP = 125


def _run(words: Sequence[str]) -> None:
    """train a script, -m module or installed command, with live progress"""
    options, rest = settings.parse_with_demo(words, "xla-dash run")
    if options.background:
        raise XlaDashError("A run ends with the command that started it. Drop --background and add `&`.")
    api.launch(lambda: targets.resolve(rest), options, Terminal())


def _demo(words: Sequence[str]) -> None:
    """train a lesson's workload, which needs no download; takes the options of `run`"""
    if {"-h", "--help"} & set(words[:1]):
        print("usage: xla-dash demo [LESSON] [options]\n\nlessons:")
        print("".join(f"  {name:<13}{about}\n" for name, about in LESSONS.items()))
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


def _add_formats(parser: settings.Parser) -> None:
    parser.add_argument("--html", metavar="FILE", help="write a report that opens offline")
    parser.add_argument("--csv", metavar="FILE", help="write a row for each step")
    parser.add_argument("--markdown", action="store_true", help="print a summary for a bug report")


def _export(runs: Sequence[stored.Run], options: argparse.Namespace) -> bool:
    for suffix in ("html", "csv"):
        if file := getattr(options, suffix):
            exports.write(runs, file, suffix)
            print(f"Wrote {file}", file=sys.stderr)
    if options.markdown:
        print(exports.as_markdown(runs))
    return bool(options.html or options.csv or options.markdown)


def _report(words: Sequence[str]) -> None:
    """print a run's figures and findings"""
    parser = settings.Parser(prog="xla-dash report", description=_report.__doc__)
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    _add_formats(parser)
    options = parser.parse_args(words)
    run = stored.load(options.run)
    if not _export([run], options) or options.json:
        print(json.dumps(run.summary, allow_nan=False) if options.json else text.report(run))


def _percent(word: str) -> float:
    if not re.fullmatch(r"\d+\.?\d*\s*%?", word):
        raise argparse.ArgumentTypeError(f"expected a percentage such as 10, not {word!r}")
    return float(word.rstrip("% "))


def _compare(words: Sequence[str]) -> int:
    """print runs side by side, and say what differed"""
    parser = settings.Parser(prog="xla-dash compare", description=_compare.__doc__)
    parser.add_argument("first", metavar="A", help="the baseline's folder")
    parser.add_argument("others", metavar="B", nargs="+", help="another run's folder")
    parser.add_argument(
        "--fail-slower",
        type=_percent,
        metavar="PERCENT",
        help="exit with 1 if B is clearly slower by more than this, or 125 if that cannot be told",
    )
    _add_formats(parser)
    options = parser.parse_args(words)
    runs = [stored.load(path) for path in (options.first, *options.others)]
    comparison = compare(*runs)
    if not _export(runs, options):
        print(comparison)
    if options.fail_slower is None:
        return 0
    slowdowns = [contrast.slowdown() for contrast in comparison.contrasts]
    if None in slowdowns or any(run.status in ("failed", "killed") for run in runs):
        print("xla-dash: cannot tell: each run must end well, after 10 or more steps.", file=sys.stderr)
        return _BISECT_SKIP
    return int(100 * max(filter(None, slowdowns), default=0) > options.fail_slower)


_COMMANDS: dict[str, Callable[[Sequence[str]], int | None]] = {
    "run": _run,
    "demo": _demo,
    "tune": _tune,
    "report": _report,
    "compare": _compare,
    "doctor": doctor.examine,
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
        return _COMMANDS[name](words) or 0
    except RunFailed:
        return 1  # The report has said why.
    except XlaDashError as error:
        print(f"xla-dash: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
