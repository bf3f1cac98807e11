"""Keeps tokens and passwords out of everything that is written to a run folder."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence

MASK = "[redacted]"
_SECRET_NAME = re.compile(
    r"(?:^|[-_.])(?:token|secret|password|passwd|pass|key|apikey|credentials?|auth)$|secret", re.IGNORECASE
)
_KNOWN_FORMS = [
    r"\bhf_[A-Za-z0-9]{20,}",
    r"\bgh[pousr]_[A-Za-z0-9]{20,}",
    r"\bsk-[A-Za-z0-9_-]{20,}",
    r"\bA[KS]IA[A-Z0-9]{16}\b",
    r"(?<=://)[^/\s:@]+:[^/\s@]+(?=@)",
]
# Shorter values, such as `--pad-token <pad>`, would blank out ordinary words in the log.
_SHORTEST_SECRET = 6
# "key" also names columns, as in `--text-key sentence1`.
_SHORTEST_KEY = 12


def _is_secret(name: str, value: str) -> bool:
    shortest = _SHORTEST_KEY if name.lower().endswith("key") else _SHORTEST_SECRET
    return bool(_SECRET_NAME.search(name)) and len(value) >= shortest and not value.startswith("--")


class Redactor:
    """Masks well-known token formats and the values of secret-looking flags and variables."""

    def __init__(self, args: Sequence[str], environment: Mapping[str, str]) -> None:
        named = [
            *environment.items(),
            *((flag, value) for flag, value in itertools.pairwise(args) if flag.startswith("-")),
            *(word.partition("=")[::2] for word in args),
        ]
        secrets = {value for name, value in named if _is_secret(name, value)}
        longest_first = sorted(secrets, key=len, reverse=True)
        self._pattern = re.compile("|".join([*map(re.escape, longest_first), *_KNOWN_FORMS]))

    def __call__(self, text: str) -> str:
        return self._pattern.sub(MASK, text)
