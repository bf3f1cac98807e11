"""Turns what the user typed into something that a worker can run."""

from __future__ import annotations

import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from xla_dash import fairseq_setup
from xla_dash.errors import XlaDashError
from xla_dash.settings import suggest


@dataclass(frozen=True)
class Program:
    """Code on disk. `where` is a script's path, a module's name or a command's entry point."""

    kind: Literal["script", "module", "command"]
    where: str
    typed: str
    args: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.typed.rpartition(".")[2] if self.kind == "module" else Path(self.typed).stem

    @property
    def label(self) -> str:
        return shlex.join([*(["-m"] if self.kind == "module" else []), self.typed, *self.args])

    def source(self) -> bytes:
        if self.kind == "script":
            return Path(self.where).read_bytes()
        return _module_source(self.where.partition(":")[0])


@dataclass(frozen=True)
class Function:
    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    # It uses objects that are already on this process's device.
    holds_device: bool = False

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", "function")).strip("<>")

    @property
    def label(self) -> str:
        return f"{self.name}()"


@dataclass(frozen=True)
class Cell:
    """Python source from a notebook, and the namespace that it sees."""

    code: str
    namespace: dict[str, Any]
    # Its name in the kernel, where its functions outlive the run.
    file: str
    name = "cell"

    @property
    def label(self) -> str:
        return f"cell {hashlib.sha256(self.code.encode()).hexdigest()[:6]}"


Target = Program | Function | Cell


def is_trainer(value: object) -> bool:
    return any(
        base.__name__ == "Trainer" and base.__module__.startswith("transformers")
        for base in type(value).__mro__
    )


def from_object(value: Any, args: Sequence[Any] = ()) -> Function:
    if is_trainer(value):

        def trainer(*args: Any) -> Any:
            return value.train(*args)  # Looked up late, once the Trainer is being watched.

        return Function(trainer, tuple(args), holds_device=True)
    if not callable(value):
        raise XlaDashError(
            f"A {type(value).__name__} cannot be trained. Give a script, a function or a Trainer."
        )
    return Function(value, tuple(args))


def split_words(line: str) -> list[str]:
    """Split as a shell would: quotes, continued lines and a trailing comment."""
    line = re.sub(r"\\[ \t]*\r?\n", " ", line.replace("\N{NO-BREAK SPACE}", " "))
    # shlex would also start a comment at the '#' in `run#2`, which a shell does not.
    line = re.sub(r"""("(?:\\.|[^"\\])*"|'[^']*'|\\.)|(?<!\S)#.*""", lambda match: match[1] or "", line)
    try:
        return shlex.split(line)
    except ValueError as error:
        raise XlaDashError(f"Cannot read the command: {str(error).lower()}. Check its quotes.") from error


def resolve(words: Sequence[str], namespace: Mapping[str, Any] | None = None) -> Target:
    """`words` is a command as it would be typed in a shell, or a name in the notebook's `namespace`."""
    words = list(words)
    if words and words[0].startswith("!"):
        words[:1] = [words[0][1:]] if words[0] != "!" else []
    environment = {}
    while words and (assignment := re.fullmatch(r"([A-Z_][A-Z0-9_]*)=(.*)", words[0])):
        environment[assignment[1]] = assignment[2]
        del words[0]
    if words and re.fullmatch(r"python[\d.]*", Path(words[0]).name):
        del words[: 2 if words[1:2] == ["-u"] else 1]
    if not words or words == ["-m"]:
        raise XlaDashError("Nothing to run. Name a script, `-m module`, an installed command or a function.")

    first, *args = words
    if first == "-m":
        _require_module(args[0])
        return Program("module", args[0], args[0], tuple(args[1:]), environment)
    path = Path(first).expanduser()
    name = first.removesuffix("()")
    if namespace and name in namespace and (callable(namespace[name]) or is_trainer(namespace[name])):
        return from_object(namespace[name], args)
    if path.is_file():
        if path.suffix in (".sh", ".ipynb"):
            raise XlaDashError(f"{first} is not a Python script. Give the Python command that it runs.")
        return Program("script", str(path.absolute()), first, tuple(args), environment)
    if first in ("torchrun", "accelerate", "deepspeed"):
        raise XlaDashError(f"xla_dash starts the replicas itself. Drop `{first} ...` and pass --nprocs.")
    for entry in importlib.metadata.entry_points(group="console_scripts", name=first):
        return Program("command", f"{entry.module}:{entry.attr}", first, tuple(args), environment)
    if first.startswith("fairseq-"):
        # A checkout on the path has the commands' modules, but no entry points.
        module = f"fairseq_cli.{first.removeprefix('fairseq-').replace('-', '_')}"
        _require_module(module)
        return Program("command", f"{module}:cli_main", first, tuple(args), environment)
    raise XlaDashError(_explain_missing(first, path, namespace or {}))


def _explain_missing(first: str, path: Path, namespace: Mapping[str, Any]) -> str:
    if first in namespace:
        kind = type(namespace[first]).__name__
        return f"`{first}` is a {kind}, not a function or a Trainer. To use its value, write ${first}."
    if path.is_dir():
        return f"{first} is a folder that holds no run. Name a script, or the folder of a run."
    if path.suffix or os.sep in first:
        siblings = [str(path.parent / other.name) for other in path.parent.glob("*.py")]
        return f"No such file: {first} (the working folder is {Path.cwd()}).{suggest(first, siblings)}"
    if shutil.which(first):
        return f"`{first}` is not a Python command of this environment. Give the Python script that trains."
    known = [name for name, value in namespace.items() if callable(value)]
    known += [other.name for other in Path.cwd().glob("*.py")]
    return (
        f"`{first}` is not a file, an installed command or a function.{suggest(first, known)}"
        " If a cell defines it, run that cell first."
    )


def _module_roots(module: str) -> list[Path]:
    """Where a module's files would be, without their suffix. Imports nothing, not even its parents."""
    top, *parts = module.split(".")
    roots = [Path(folder or ".", top) for folder in ("", *sys.path)]
    if top.isidentifier() and (spec := importlib.util.find_spec(top)):
        roots += map(Path, spec.submodule_search_locations or [])
    return [root.joinpath(*parts) for root in roots]


def _module_file(module: str) -> Path | None:
    files = (file for root in _module_roots(module) for file in (Path(f"{root}.py"), root / "__main__.py"))
    return next((file for file in files if file.is_file()), None)


def _module_source(module: str) -> bytes:
    file = _module_file(module)
    return file.read_bytes() if file else b""


def _require_module(module: str) -> None:
    if module.startswith("fairseq") and not fairseq_setup.is_installed():
        raise XlaDashError(fairseq_setup.NOT_INSTALLED)
    if _module_file(module) is None:
        raise XlaDashError(f"No module named {module!r} can be run. Check its spelling, or install it.")
