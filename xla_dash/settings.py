"""A run's settings, and the one parser that the magic, the command and the API share."""

from __future__ import annotations

import argparse
import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NoReturn

import msgspec

from xla_dash.errors import XlaDashError
from xla_dash.lessons import LESSONS


class Settings(msgspec.Struct, frozen=True):
    bucketing: bool = False
    buckets: tuple[int, ...] = ()
    bf16: bool | None = None
    bf16_weights: bool = False
    nprocs: int | Literal["all"] | None = None
    steps: int | None = None
    name: str | None = None
    out: str | None = None
    memory_limit: int | None = None
    background: bool = False
    here: bool = False
    neuron_transformer: bool = False
    neuron_o1: bool = False
    precompile: bool = False


def suggest(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {close[0]}?" if close else ""


class Parser(argparse.ArgumentParser):
    """Raises where argparse would print and exit, which a kernel must not do."""

    def error(self, message: str) -> NoReturn:
        raise XlaDashError(f"{message}. See `{self.prog} --help`.")


def _count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9_]*", text):
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text.replace("_", ""))


def _nprocs(text: str) -> int | str:
    return "all" if text.lower() == "all" else _count(text)


def _edges(text: str) -> tuple[int, ...]:
    return tuple(sorted({_count(word) for word in re.split(r"[,\s]+", text.strip("[]() ,"))}))


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*)\s*([kmgt]?)(?:i?b)?", text.strip().lower())
    size = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
    if size < 2**20:
        raise argparse.ArgumentTypeError(f"expected a size such as 512MB or 12GB, not {text!r}")
    return size


def make_parser(prog: str) -> Parser:
    parser = Parser(
        prog=prog,
        usage="%(prog)s [options] TARGET [ARGS]",
        description="Train TARGET and watch it. Options end at the target; the rest is the target's.",
        allow_abbrev=False,
        add_help=False,
    )
    add = parser.add_argument
    toggle = argparse.BooleanOptionalAction
    add("--bucketing", action=toggle, help="hold the run to a few static graphs, with the same result")
    add("--buckets", type=_edges, metavar="N,N", help="pad to these lengths, not to planned ones")
    add("--bf16", action=toggle, help="mixed precision with fp32 weights (unset: as the target says)")
    add("--bf16-weights", action="store_true", help="weights in bf16 too, for half the memory")
    add("--nprocs", type=_nprocs, metavar="N", help="data-parallel replicas: a number, or 'all'")
    add("--steps", type=_count, metavar="N", help="a trial: stop after N steps and leave checkpoints alone")
    add("--name", help="the run's label")
    add("--out", metavar="DIR", help="the run's folder (default: a new one under xla_dash_runs/)")
    add("--memory-limit", type=_size, metavar="SIZE", help="end the run if it passes this much host RAM")
    add("--background", action="store_true", help="return at once")
    add("--here", action="store_true", help="train in this very process, which may already hold the device")
    add("--neuron-transformer", action="store_true", help="Trainium: compile with --model-type=transformer")
    add("--neuron-o1", action="store_true", help="Trainium: compile with -O1, which is quickest")
    add(
        "--precompile",
        action="store_true",
        help="Trainium: compile the graphs in parallel, and train nothing",
    )
    add("-h", "--help", action="help", help="show this help")
    return parser


def parse(words: Sequence[str], prog: str) -> tuple[Settings, list[str]]:
    """Split a command line into our settings and the target with its arguments."""
    parser = make_parser(prog)
    actions = {flag: action for action in parser._actions for flag in action.option_strings}
    options: list[str] = []
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-m":
        word = rest.pop(0)
        if word == "--":
            break
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-")
        if flag not in actions:
            raise XlaDashError(f"Unknown option {flag}.{suggest(flag, actions)} See `{prog} --help`.")
        if not equals and actions[flag].nargs != 0 and rest and not rest[0].startswith("--"):
            equals, value = "=", rest.pop(0)
        options.append(flag + equals + value)
    given = {name: value for name, value in vars(parser.parse_args(options)).items() if value is not None}
    if "buckets" in given:
        given.setdefault("bucketing", True)
    if given["bf16_weights"]:
        if given.get("bf16") is False:
            raise XlaDashError("--bf16-weights and --no-bf16 contradict each other. Drop one of them.")
        given["bf16"] = True
    return Settings(**given), rest


def parse_with_demo(words: Sequence[str], prog: str) -> tuple[Settings, list[str]]:
    """Like `parse`, with `demo [LESSON]` for a target. Our options may stand on either side of it."""
    settings, rest = parse(words, prog)
    if rest[:1] != ["demo"]:
        return settings, rest
    named = bool(rest[1:]) and not rest[1].startswith("-")
    name = rest[1].replace("-", "_") if named else next(iter(LESSONS))
    if name not in LESSONS:
        raise XlaDashError(f"There is no lesson named {name!r}. The lessons are: {', '.join(LESSONS)}.")
    settings, args = parse([*words[: len(words) - len(rest)], *rest[1 + named :]], prog)
    return settings, ["-m", f"xla_dash.lessons.{name}", *args]


def from_keywords(keywords: Mapping[str, Any]) -> Settings:
    """Settings from the Python API, checked as the command line's are."""
    words = []
    for name, value in keywords.items():
        if name not in Settings.__struct_fields__:
            raise XlaDashError(
                f"Unknown option {name!r}.{suggest(name, Settings.__struct_fields__)}"
                f" The options are {', '.join(Settings.__struct_fields__)}."
            )
        if value is True:
            words.append(f"--{name}")
        elif value is False and name == "bf16":
            words.append("--no-bf16")
        elif value is not None and value is not False:
            words.append(f"--{name}={value}")
    return parse(words, "xla-dash run")[0]


def describe(settings: Settings) -> str:
    """The toggles in a few words, such as "bucketing, bf16"."""
    words = ["bucketing"] if settings.bucketing else []
    if settings.bf16 is not None:
        words.append("bf16 weights" if settings.bf16_weights else "bf16" if settings.bf16 else "fp32")
    if settings.nprocs not in (None, 1):
        words.append(f"nprocs {settings.nprocs}")
    extras = {
        "transformer": settings.neuron_transformer,
        "-O1": settings.neuron_o1,
        "precompile": settings.precompile,
    }
    return ", ".join([*words, *(word for word, is_on in extras.items() if is_on)]) or "stock"


def as_options(toggles: Mapping[str, Any]) -> str:
    """As they would be typed."""
    words = {f"--{name.replace('_', '-')}": value for name, value in toggles.items()}
    return " ".join(flag if value is True else f"{flag} {value}" for flag, value in words.items() if value)
