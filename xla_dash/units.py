"""Figures as people read them."""

from __future__ import annotations

from collections.abc import Mapping

UNKNOWN = "n/a"


def format_bytes(count: float | None) -> str:
    if count is None:
        return UNKNOWN
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.{0 if count >= 100 * size else 1}f} {unit}"
    return f"{count:.0f} B"


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds < 10:
        return f"{seconds:.1f} s"
    whole = round(seconds)
    if whole < 120:
        return f"{whole} s"
    if whole < 3600:
        return f"{whole // 60} min {whole % 60} s"
    return f"{whole // 3600} h {whole % 3600 // 60} min"


def format_number(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_shape(shape: list[int]) -> str:
    return "×".join(map(str, shape))


def describe_holders(holders: Mapping[str, int], most: int = 5) -> str:
    """Who holds how many bytes, largest first. Many ranks count as one holder."""
    ranks = {name: size for name, size in holders.items() if name.startswith("rank ")}
    if len(ranks) > 2:
        fullest = max(ranks, key=ranks.__getitem__)
        together = f"{len(ranks)} ranks (most of all {fullest})"
        holders = {together: sum(ranks.values()), **{n: s for n, s in holders.items() if n not in ranks}}
    ordered = sorted(holders.items(), key=lambda item: -item[1])[:most]
    return ", ".join(f"{format_bytes(size)} in {name}" for name, size in ordered)
