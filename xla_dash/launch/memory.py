"""Host RAM as the system sees it: the real limit, and whether it has killed for it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT = Path("/")


def _cgroups(root: Path) -> Iterator[Path]:
    """Ours, then its ancestors: any of them may set the limit, and a container sees its own as the root."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers == "" or "memory" in controllers.split(","):
            own = Path(group.lstrip("/"))
            mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
            yield from (mount / level for level in (own, *own.parents))


def _numbers(files: Iterator[Path], pattern: str) -> Iterator[int]:
    for file in files:
        with contextlib.suppress(OSError):
            yield from map(int, re.findall(pattern, file.read_text(), re.MULTILINE))


def host_limit(root: Path = _ROOT) -> int:
    """The container's limit if there is one, else the machine's RAM."""
    files = (group / name for group in _cgroups(root) for name in ("memory.max", "memory.limit_in_bytes"))
    return min([psutil.virtual_memory().total, *_numbers(files, r"^\d+$")])


def oom_kills(root: Path = _ROOT) -> int | None:
    """How many processes the system has killed for memory, in our cgroup if it counts them."""
    files = [group / name for group in _cgroups(root) for name in ("memory.events", "memory.oom_control")]
    return next(_numbers(iter([*files, root / "proc/vmstat"]), r"^oom_kill (\d+)$"), None)


def free_share() -> float:
    machine = psutil.virtual_memory()
    return machine.available / machine.total
