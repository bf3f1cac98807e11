"""Files to share: an HTML report that opens offline, CSV, and Markdown for a bug report."""

from __future__ import annotations

import base64
import csv
import io
import math
import os
import re
from collections.abc import Callable, Sequence
from html import escape
from pathlib import Path
from string import Template

import msgspec

from xla_dash.comparison import COLUMNS, tabulate
from xla_dash.errors import XlaDashError
from xla_dash.stored import Run
from xla_dash.views import board, picture, text
from xla_dash.views.traces import COLOURS, PANELS, RunTraces

_LOG_CHARACTERS = 20_000
_MAIN_PACKAGES = (
    "python",
    "xla-dash",
    "torch",
    "torch-xla",
    "libtpu",
    "torch-neuronx",
    "transformers",
    "accelerate",
    "fairseq",
)


def as_html(runs: Sequence[Run]) -> str:
    if len(runs) > len(COLOURS):
        raise XlaDashError(f"A report draws at most {len(COLOURS)} runs. Choose fewer.")
    plotted = [(RunTraces(run), colour) for colour, run in enumerate(runs)]
    state = {
        "panels": PANELS,
        "words": board.words(runs, range(len(runs)), runs),
        "together": [board.frame(*one) for one in plotted],
        "apart": [board.frame(*one, ranks_apart=True) for one in plotted],
        "output": runs[-1].output_tail(_LOG_CHARACTERS),
        "plotly": base64.b64encode(board.packed_plotly()).decode(),
    }
    return Template((board.STATIC / "report.html").read_text(encoding="utf-8")).substitute(
        title=escape(", ".join(run.name for run in runs)),
        target=escape(runs[-1].record.manifest.target),
        style=board.style(),
        still=picture.still(plotted, "report")["text/html"],
        # No text of a run can then close the script element.
        state=msgspec.json.encode(state).decode().replace("<", "\\u003c"),
        script=board.script(),
    )


def _cell(words: str) -> str:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{words}" if re.match(r"\s*[=+\-@]|[\t\r]", words) else words


def as_csv(runs: Sequence[Run]) -> str:
    tables = [run.columns() for run in runs]
    names = list(dict.fromkeys(name for table in tables for name in table))
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(["run", "step", *map(_cell, names)])
    for run, table in zip(runs, tables, strict=True):
        steps = len(table["seconds"])
        columns = [table[name].tolist() if name in table else [math.nan] * steps for name in names]
        for step, values in enumerate(zip(*columns, strict=True), start=1):
            writer.writerow([_cell(run.name), step, *("" if math.isnan(v) else f"{v:.15g}" for v in values)])
    return file.getvalue()


def _inline(words: str) -> str:
    """Also an @, which would notify whoever has that name."""
    return re.sub(r"[\\`*_\[\]<>|~$&#!@]", lambda match: f"&#{ord(match[0])};", " ".join(words.split()))


def _fenced(words: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", words)), default=0))
    return f"{fence}text\n{words}\n{fence}"


def as_markdown(runs: Sequence[Run]) -> str:
    table = tabulate(runs)
    lines = [f"| {' | '.join(map(_inline, line))} |" for line in zip(COLUMNS, *table.rows, strict=True)]
    blocks = ["\n".join([lines[0], "|---" * (1 + len(runs)) + "|", *lines[1:]])]
    blocks += [_fenced(str(contrast)) for contrast in table.contrasts]
    for run in runs:
        manifest = run.record.manifest
        versions = ", ".join(
            f"{name} {manifest.versions[name]}" for name in _MAIN_PACKAGES if name in manifest.versions
        )
        facts = f"{manifest.target}\non {manifest.device}, with {versions}"
        blocks += [
            f"### {_inline(run.name)}",
            _fenced("\n\n".join([facts, *text.messages(run), *filter(None, [run.error])])),
        ]
    return "\n\n".join(blocks) + "\n"


# By file suffix.
FORMATS: dict[str, Callable[[Sequence[Run]], str]] = {"html": as_html, "csv": as_csv, "md": as_markdown}


def write(runs: Sequence[Run], file: str | os.PathLike[str], suffix: str | None = None) -> None:
    """In the format that the file's suffix names, unless `suffix` does."""
    path = Path(file).expanduser()
    suffix = suffix or path.suffix[1:].lower()
    if suffix not in FORMATS:
        raise XlaDashError(f"Cannot tell a format from {path.name!r}. End it in .html, .csv or .md.")
    try:
        path.write_text(FORMATS[suffix](runs), encoding="utf-8", newline="")
    except OSError as error:
        raise XlaDashError(f"Cannot write {path}: {error.strerror}. Choose a folder of your own.") from error
