"""Runs a target as Python itself would, and describes its exceptions in its own terms."""

from __future__ import annotations

import ast
import linecache
import pkgutil
import runpy
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from xla_dash import fairseq_setup, places
from xla_dash.errors import XlaDashError
from xla_dash.launch import parcel
from xla_dash.launch.job import Job, Shipped
from xla_dash.record.schema import Failure
from xla_dash.targets import Program
from xla_dash.worker.stalls import collective_in

_CELL = "<this cell>"
_KEPT_CHARACTERS = 10_000
_PACKAGE = Path(__file__).parents[1]
_OUR_FRAMES = (
    *(f"{_PACKAGE / room}" for room in ("worker", "launch", "frameworks", "devices")),
    "<frozen runpy",
)


def load(job: Job, code_file: int) -> Callable[[], Any]:
    """The target, ready to call. Done before replicas fork, so that they share the notebook's data."""
    if isinstance(job.code, Program):
        return load_program(job.code, job)
    assert job.code is not None
    return _load_shipped(job.code, job, code_file)


def load_program(program: Program, job: Job) -> Callable[[], Any]:
    sys.argv = [program.typed, *program.args]
    if program.kind == "script":
        sys.path.insert(0, str(Path(program.where).resolve().parent))
        return lambda: runpy.run_path(program.where, run_name="__main__")
    if program.kind == "module":
        sys.path[:] = [job.cwd, *job.sys_path]
        return lambda: runpy.run_module(program.where, run_name="__main__", alter_sys=True)
    return lambda: sys.exit(pkgutil.resolve_name(program.where)())


def _load_shipped(shipped: Shipped, job: Job, code_file: int) -> Callable[[], Any]:
    sys.argv = ["xla_dash"]
    sys.path[:] = job.sys_path
    for file, (_, lines) in shipped.sources.items():
        _remember_source(file, lines)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    function, rest = parcel.read(code_file)
    namespace = getattr(function, "__globals__", {})
    # Plain pickle, as in torch.save(model), looks for the notebook's classes there.
    main.__getattr__ = lambda name: _look_up(namespace, name)  # type: ignore[method-assign]
    if shipped.kind == "function":
        return lambda: function(*rest)
    source, needed = rest
    namespace.update(needed)
    _remember_source(_CELL, source.splitlines(keepends=True))
    return lambda: run_cell(source, namespace, _CELL)


def _look_up(namespace: dict[str, Any], name: str) -> Any:
    if name not in namespace:
        raise AttributeError(name)
    return namespace[name]


def _remember_source(file: str, lines: list[str]) -> None:
    linecache.cache[file] = (sum(map(len, lines)), None, lines, file)


def run_cell(source: str, namespace: dict[str, Any], file: str) -> Any:
    """Returns the value of a final expression, as a notebook shows it."""
    tree = ast.parse(source, file)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, file, "exec", dont_inherit=True), namespace)
    if isinstance(last, ast.Expr):
        return eval(compile(ast.Expression(last.value), file, "eval", dont_inherit=True), namespace)
    return None


def describe_failure(error: BaseException, job: Job, time: float) -> Failure:
    words = job.places()
    report = traceback.TracebackException.from_exception(error)
    place = words.of(places.site_of((frame.filename, frame.lineno or 0) for frame in reversed(report.stack)))
    in_collective = collective_in((frame.filename, frame.name) for frame in report.stack) is not None
    chain = [report]
    for link in chain:
        chain += [cause for cause in (link.__cause__, link.__context__) if cause]
        link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith(_OUR_FRAMES)]
        for frame in link.stack:
            frame.filename = words.label(frame.filename)
    text = str(error) if isinstance(error, XlaDashError) else "".join(report.format()).rstrip()
    if isinstance(error, ModuleNotFoundError) and error.name in ("fairseq", "fairseq_cli"):
        text += f"\n{fairseq_setup.NOT_INSTALLED}"
    text = job.redactor()(text)
    if len(text) > 2 * _KEPT_CHARACTERS:  # XLA puts the cause first, and then pages of allocations.
        text = f"{text[:_KEPT_CHARACTERS]}\n...\n{text[-_KEPT_CHARACTERS:]}"
    if place is None:
        return Failure(time, text)
    return Failure(time, text, place.file, place.line, place.text, in_collective)
