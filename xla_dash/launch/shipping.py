"""Packs a notebook's function or cell, with the globals that it uses, for a fresh process."""

from __future__ import annotations

import ast
import contextlib
import dis
import inspect
import pickle
import types
from collections.abc import Iterator
from typing import IO, Any

import cloudpickle

from xla_dash.errors import XlaDashError
from xla_dash.launch import parcel
from xla_dash.launch.job import Shipped
from xla_dash.places import notebook_cells
from xla_dash.targets import Cell, Function


def ship(target: Function | Cell, file: IO[bytes]) -> Shipped:
    """Write (function, arguments) for a function, or (anchor, (source, globals)) for a cell."""
    payload: tuple[Any, ...]
    if isinstance(target, Cell):
        used = _names_read_by_cell(target.code)
        needed = {name: target.namespace[name] for name in used if name in target.namespace}
        # cloudpickle gives all functions of one namespace the same globals again. The cell runs in the
        # anchor's, so that the notebook's helpers see what the cell assigns.
        payload = (types.FunctionType((lambda: None).__code__, target.namespace), (target.code, needed))
    else:
        needed = {**_globals_of(target.function), **{f"args[{i}]": a for i, a in enumerate(target.args)}}
        payload = (target.function, target.args)
    try:
        parcel.write(payload, file)
    except OSError as error:
        raise XlaDashError(
            f"The notebook's data could not be written for the training process: {error}."
            " Make room in the temporary folder (TMPDIR), or load the data inside the target."
        ) from error
    except Exception as error:
        name, value = _find_unsendable(needed, set()) or (target.name, payload[0])
        raise XlaDashError(
            f"`{name}` (a {type(value).__name__}) cannot be sent to the training process: {error}."
            f" Create it inside the {'cell' if isinstance(target, Cell) else 'function'},"
            " or train in this process with --here."
        ) from error
    file.flush()
    return Shipped("cell" if isinstance(target, Cell) else "function", notebook_cells())


def names_used(target: Function | Cell) -> set[str]:
    """Every name, attribute and package that the code mentions, through the notebook's helpers too."""
    if isinstance(target, Cell):
        code = _compile(target.code)
        names = _names_in(code)
        values = [target.namespace[name] for name in names if name in target.namespace]
    else:
        names, values = set(), [target.function]
    seen = set()
    while values:
        value = values.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
        names.update(str(home).split("."))
        if inspect.isfunction(value) and (home == "__main__" or value is getattr(target, "function", None)):
            names |= _names_in(value.__code__)
            values += _globals_of(value).values()
    return names


def _compile(source: str | ast.stmt) -> types.CodeType:
    try:
        return compile(source if isinstance(source, str) else ast.Module([source], []), "<cell>", "exec")
    except SyntaxError as error:
        raise XlaDashError(f"Line {error.lineno} of the cell is not valid Python: {error.msg}.") from error


def _all_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _all_code(constant)


def _names_in(code: types.CodeType) -> set[str]:
    return {part for inner in _all_code(code) for name in inner.co_names for part in name.split(".")}


def _globals_read(code: types.CodeType) -> set[str]:
    instructions = (i for inner in _all_code(code) for i in dis.get_instructions(inner))
    return {i.argval for i in instructions if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def _names_read_by_cell(source: str) -> set[str]:
    """Leaves out names that the cell sets first: their old values may be huge, or unsendable."""
    _compile(source)
    needed: set[str] = set()
    assigned: set[str] = set()
    for statement in ast.parse(source).body:
        code = _compile(statement)
        # Inside a loop or a `with`, a name stored before its first load is the statement's own.
        first_use: dict[str, str] = {}
        for instruction in dis.get_instructions(code):
            if instruction.opname in ("LOAD_NAME", "STORE_NAME"):
                first_use.setdefault(instruction.argval, instruction.opname)
        stored = {name for name, use in first_use.items() if use == "STORE_NAME"}
        branches = any(isinstance(node, ast.If | ast.Try | ast.Match) for node in ast.walk(statement))
        needed |= _globals_read(code) - assigned - (_bound_by_header(statement) if branches else stored)
        if not branches and not isinstance(statement, ast.For | ast.While):
            assigned |= stored
    if "get_ipython" in needed:
        raise XlaDashError(
            "The cell uses a magic or a !command, which only the kernel can run. Move it to another cell."
        )
    return needed


def _bound_by_header(statement: ast.stmt) -> set[str]:
    headers: list[ast.AST] = []
    if isinstance(statement, ast.For):
        headers = [statement.target]
    elif isinstance(statement, ast.With):
        headers = [item.optional_vars for item in statement.items if item.optional_vars]
    return {node.id for header in headers for node in ast.walk(header) if isinstance(node, ast.Name)}


def _globals_of(function: object) -> dict[str, Any]:
    if not inspect.isfunction(function):
        return {}
    found = {
        n: function.__globals__[n] for n in _globals_read(function.__code__) if n in function.__globals__
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # A closure variable that has no value yet.
            found[name] = cell.cell_contents
    return found


class _Discard:
    def write(self, data: bytes | pickle.PickleBuffer) -> None:
        pass


def _find_unsendable(values: dict[str, Any], seen: set[int]) -> tuple[str, Any] | None:
    """The innermost named value that fails: a helper is not to blame for the global that it reads."""
    for name, value in values.items():
        if id(value) in seen:
            continue
        seen.add(id(value))
        try:
            cloudpickle.dump(value, _Discard())
        except Exception:
            holder = value if inspect.isclass(value) else type(value)
            functions = [value, *vars(holder).values()]
            inner = {n: v for function in functions for n, v in _globals_of(function).items()}
            return _find_unsendable(inner, seen) or (name, value)
    return None
