"""Finds the user's own line in a stack, and the library's line beneath it."""

from __future__ import annotations

import functools
import linecache
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Literal

from xla_dash.record.schema import Place

Frame = tuple[str, int]
# Cheap to make and to compare: the user's innermost frame, and a library's further in.
Site = tuple[Frame | None, Frame | None]
# File name to (label such as "Cell In[3]", lines).
Sources = Mapping[str, tuple[str, list[str]]]

_PACKAGE = str(Path(__file__).parent)
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/((\w+).*)")
_MACHINERY = ("torch", "torch_xla", "IPython", "ipykernel", "typing_extensions")
_LONGEST_TEXT = 200


@functools.cache
def owner_of(file: str) -> Literal["user", "library", "machinery", "xla_dash"]:
    if file.startswith(f"{_PACKAGE}/"):
        return "user" if file.startswith(f"{_PACKAGE}/lessons/") else "xla_dash"
    if installed := _INSTALLED.fullmatch(file):
        return "machinery" if installed[2] in _MACHINERY else "library"
    python = (sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"), "<frozen", "<string>", "<@")
    return "machinery" if file.startswith(python) else "user"


def outwards(frame: FrameType | None) -> Iterator[Frame]:
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno or 0
        frame = frame.f_back


def site_of(innermost_first: Iterable[Frame]) -> Site:
    library = None
    for frame in innermost_first:
        owner = owner_of(frame[0])
        if owner == "user":
            return frame, library
        if owner == "library":
            library = library or frame
    return None, library


class Places:
    """Words for sites. `sources` gives the notebook's cells."""

    def __init__(self, sources: Sources, redact: Callable[[str], str]) -> None:
        self._sources = sources
        self._redact = redact

    def label(self, file: str) -> str:
        return self._sources[file][0] if file in self._sources else file

    def of(self, site: Site) -> Place | None:
        user, library = site
        if (frame := user or library) is None:
            return None
        file, line = frame
        lines = self._sources[file][1] if file in self._sources else linecache.getlines(file)
        text = lines[line - 1].strip() if 0 < line <= len(lines) else ""
        inner = _INSTALLED.sub(r"\1", library[0]) + f":{library[1]}" if library else None
        return Place(self.label(file), line, self._redact(text)[:_LONGEST_TEXT], inner)

    def at(self, frame: FrameType | None) -> Place | None:
        return self.of(site_of(outwards(frame)))


def notebook_cells() -> Sources:
    """The notebook's cells, which IPython keeps in linecache with no modification time."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    numbers = getattr(getattr(shell, "compile", None), "_filename_map", {})
    return {
        file: (f"Cell In[{numbers[file]}]" if file in numbers else file, list(entry[2]))
        for file, entry in list(linecache.cache.items())
        if len(entry) == 4 and entry[1] is None
    }
