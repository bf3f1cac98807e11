"""What a run was made with, so that a comparison can say what differed."""

from __future__ import annotations

import contextlib
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from xla_dash.errors import XlaDashError
from xla_dash.redaction import Redactor

_VARIABLES = re.compile(r"(XLA|PJRT|PT_XLA|TPU|LIBTPU|NEURON|OMP)_\w+")
_DISTRIBUTION = re.compile(r"([^-]+)-([^-]+?)(?:-py.*)?\.(?:dist|egg)-info")


def installed_versions() -> dict[str, str]:
    """From the folders' names: reading hundreds of metadata files would delay every rerun."""
    versions = {"python": sys.version.split()[0]}
    for entry in sys.path:
        for found in filter(None, (_DISTRIBUTION.fullmatch(p.name) for p in Path(entry).glob("*-info"))):
            versions.setdefault(re.sub(r"[_.]+", "-", found[1]).lower(), found[2])
    return dict(sorted(versions.items()))


def require_torch_xla(versions: Mapping[str, str]) -> None:
    torch, xla = (".".join(versions.get(package, "").split(".")[:2]) for package in ("torch", "torch-xla"))
    if not xla:
        raise XlaDashError(
            "torch-xla is not installed. On Colab or Kaggle, choose a TPU runtime. With no accelerator,"
            ' run `pip install "torch==2.9.0" "torch-xla==2.9.0"` (the `cpu` extra).'
        )
    if torch != xla:
        has = f"torch {versions['torch']}" if torch else "no torch"
        raise XlaDashError(
            f"torch-xla {versions['torch-xla']} needs torch {xla}, but this environment has {has}."
            f' Run `pip install "torch=={xla}.*"`.'
        )


def git_commit(*folders: Path) -> str | None:
    """Of the first folder that is in a repository."""
    for folder in folders:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["git", "-C", str(folder), "rev-parse", "--short=12", "HEAD"]
            return subprocess.run(
                command, capture_output=True, text=True, timeout=2, check=True
            ).stdout.strip()
    return None


def xla_variables(environment: Mapping[str, str], redact: Redactor) -> dict[str, str]:
    return {
        name: redact(environment[name])[:1000] for name in sorted(environment) if _VARIABLES.fullmatch(name)
    }
