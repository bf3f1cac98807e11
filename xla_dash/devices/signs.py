"""The words in which vendors' compilers and runtimes say what happened. Their prefixes vary by release."""

from __future__ import annotations

import re
from collections.abc import Iterator

_SIGNS = {
    # Neuron's caching guide.
    "cache-hit": ("Using a cached neff",),
    "compiled": ("Compiler status PASS", "Compilation Successfully Completed"),
    "cached-failure": ("Got a cached failed neff",),
    "compiler-failed": ("Failed compilation with",),
    # Neuron's compiler error codes.
    "too-many-instructions": ("NCC_EBVF030", "NCC_EVRF007", "NCC_EXTP004", "too many instructions"),
    "graph-too-large": ("NCC_EOOM001", "NCC_EOOM002", "NCC_EVRF009", "NCC_EXSP001"),
    "unsupported-operator": ("NCC_EVRF001", "NCC_EUOC002"),
    "compiler-killed": ("[F137]",),
    # OpenXLA's error 1000, the TPU runtime's two messages, and Neuron's.
    "graph-oom": ("Ran out of memory in memory space hbm",),
    "buffer-oom": (
        "Error allocating device buffer",
        "Attempting to reserve",
        "Failed to alloc DEVICE memory",
    ),
    "allocation-failed": ("DefaultCPUAllocator: can't allocate memory", "std::bad_alloc"),
}
_KINDS = {words: kind for kind, spellings in _SIGNS.items() for words in spellings}
_ANY = re.compile("|".join(map(re.escape, _KINDS)))
_ROUTINE = ("cache-hit", "compiled")
_LONGEST = 300


def found_in(text: str) -> Iterator[tuple[str, str]]:
    """Each sign's kind and, for a fault, its line from the sign onwards."""
    for match in _ANY.finditer(text):
        kind = _KINDS[match[0]]
        yield (
            kind,
            "" if kind in _ROUTINE else text[match.start() : match.start() + _LONGEST].partition("\n")[0],
        )
