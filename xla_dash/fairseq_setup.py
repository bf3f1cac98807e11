"""`xla-dash setup fairseq`: installs a release that current installers reject, and leaves torch alone."""

from __future__ import annotations

import importlib.util
import shutil
import subprocess
import sys
from collections.abc import Sequence

from xla_dash.errors import XlaDashError

NOT_INSTALLED = "fairseq is not installed. Run `xla-dash setup fairseq`, or `%xla_dash setup fairseq`."
_RELEASE = "fairseq==0.12.2"
# In place of its own pins: no installer accepts its omegaconf, and its torchaudio would replace torch.
_REQUIREMENTS = (
    "hydra-core==1.3.2",
    "omegaconf==2.3.0",
    "numpy",
    "regex",
    "sacrebleu",
    "tqdm",
    "bitarray",
    "cffi",
)
_IMPORTED = ("hydra", "omegaconf", "regex", "sacrebleu", "tqdm", "bitarray")


def is_installed() -> bool:
    return importlib.util.find_spec("fairseq_cli") is not None


def _install(*words: str) -> None:
    if importlib.util.find_spec("pip"):
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", *words]
    elif uv := shutil.which("uv"):
        command = [uv, "pip", "install", "--quiet", "--python", sys.executable, *words]
    else:
        raise XlaDashError("This environment has no pip. Run `python -m ensurepip`, then try again.")
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if done.returncode:
        raise XlaDashError(f"Installing {' '.join(words)} failed. The installer said:\n{done.stdout[-3000:]}")
    importlib.invalidate_caches()


def setup(words: Sequence[str]) -> None:
    """install fairseq beside the torch that is already here"""
    if list(words) in (["-h"], ["--help"]):
        print(f"usage: xla-dash setup fairseq\n\n{setup.__doc__}")
        return
    if list(words) != ["fairseq"]:
        raise XlaDashError("fairseq is the one thing that needs setting up. Run `xla-dash setup fairseq`.")
    fresh = not is_installed()
    if fresh and not shutil.which("g++"):
        raise XlaDashError("fairseq is built from source and needs g++. Run `apt-get install g++` first.")
    if fresh or not all(map(importlib.util.find_spec, _IMPORTED)):
        print("Installing what fairseq needs.", flush=True)
        _install(*_REQUIREMENTS)
    if fresh:
        print(f"Building {_RELEASE}. This takes about a minute.", flush=True)
        _install("--no-deps", _RELEASE)
    print("fairseq is ready. Run its commands through xla_dash, which repairs it as it loads.")
