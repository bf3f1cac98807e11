"""AWS Trainium. Written from the Neuron SDK's documents and torch-xla 2.9's source; not run on hardware."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from xla_dash.devices.base import Device, MemoryGauge
from xla_dash.errors import XlaDashError
from xla_dash.settings import Settings

_SYSFS = "sys/devices/virtual/neuron_device"
# Worker counts that AWS documents, by the instance's number of logical cores.
_DOCUMENTED_COUNTS = {2: [1, 2], 32: [1, 2, 8, 32], 64: [1, 4, 16, 64]}
_PRECOMPILER = "neuron_parallel_compile"
# Each setting's flag, and the flags of the user's that it must not override.
_FLAGS = {
    "neuron_transformer": ("--model-type=transformer", r"--model[-_]type"),
    "neuron_o1": ("-O1", r"(?<!\S)(-O|--optlevel)"),
}
STUB = (
    "The installed torch-neuronx is the placeholder from the default index, which only raises an error."
    " Uninstall it, and install the real one as the Neuron SDK's setup guide says."
)


class _Chip(msgspec.Struct):
    """One entry of `neuron-ls -j`."""

    nc_count: int
    memory_size: int | None = None


def is_stub(versions: Mapping[str, str]) -> bool:
    return versions.get("torch-neuronx") in ("1.0", "1.0.0")


def _core_numbers(ranges: str) -> list[int]:
    spans = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return [core for low, high in spans for core in range(int(low), int(high or low) + 1)]


def _in_order(paths: list[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: [int(number) for number in re.findall(r"\d+", str(path))])


class NeuronGauge(MemoryGauge):
    """Only ever reads sysfs: a write there clears counters or resets the chip."""

    source = "in use on this rank's core, from sysfs"

    def __init__(self, device: Neuron) -> None:
        self._device = device
        self._read_at = -1.0
        self._used = 0

    def read(self, batch: object, compiled: bool, resident: Callable[[], int]) -> int:
        if compiled or time.monotonic() - self._read_at > 1:
            self._read_at = time.monotonic()
            # `total` is the usage now. `present` is only the last allocation.
            self._used = sum(int(file.read_text()) for file in self._files)
        return self._used

    @functools.cached_property
    def _files(self) -> list[Path]:
        cores = _in_order(list(self._device.root.glob(f"{_SYSFS}/neuron*/neuron_core[0-9]*")))
        # On Trn2 a logical core is two physical ones, and sysfs may list either kind.
        each = max(1, len(cores) // max(1, self._device.count()))
        own = (_core_numbers(os.environ.get("NEURON_RT_VISIBLE_CORES", "")) or [0])[0]
        mine = cores[own * each : (own + 1) * each]
        files = [file for core in mine for file in core.glob("stats/memory_usage/device_mem/*/total")]
        if not files:
            raise FileNotFoundError(f"sysfs has no memory figures for core {own}")
        chip = next(iter(self._device.chips), None)
        self.limit = chip.memory_size // chip.nc_count if chip and chip.memory_size else None
        return files


class Neuron(Device):
    name = "NEURON"
    title = "Trainium device"
    files = r"/dev/neuron\d+"
    selectors = ("NEURON_RT_VISIBLE_CORES", "NEURON_RT_NUM_CORES")
    least_compile_seconds = 60.0

    def _command(self, name: str) -> str | None:
        places = (
            Path(sys.executable).parent,
            self.environment.get("PATH", ""),
            self.root / "opt/aws/neuron/bin",
        )
        return shutil.which(name, path=os.pathsep.join(map(str, places)))

    @functools.cached_property
    def chips(self) -> list[_Chip]:
        """neuron-ls counts logical cores, which is what a worker gets. Which kind sysfs counts is unknown."""
        in_sysfs = []
        for file in self.root.glob(f"{_SYSFS}/neuron*/core_count"):
            with contextlib.suppress(OSError, ValueError):
                in_sysfs.append(_Chip(int(file.read_text())))
        if (in_sysfs or any(self.root.glob("dev/neuron[0-9]*"))) and (command := self._command("neuron-ls")):
            with contextlib.suppress(OSError, subprocess.SubprocessError, msgspec.DecodeError):
                listed = subprocess.run([command, "-j"], capture_output=True, timeout=10, check=True)
                return msgspec.json.decode(listed.stdout, type=list[_Chip])
        return in_sysfs

    def count(self) -> int:
        return sum(chip.nc_count for chip in self.chips)

    def _visible(self) -> list[int]:
        return _core_numbers(self.environment.get("NEURON_RT_VISIBLE_CORES", ""))

    def replica_counts(self) -> list[int]:
        if visible := self._visible():
            return sorted({1, len(visible)})
        return _DOCUMENTED_COUNTS.get(self.count(), sorted({1, max(1, self.count())}))

    def explain_counts(self) -> str:
        if visible := self._visible():
            return f"NEURON_RT_VISIBLE_CORES names {len(visible)} cores, and must name one for each worker"
        return f"Neuron allows only some worker counts on {self.count()} cores"

    def describe(self) -> str:
        return f"Trainium, {len(self.chips)} chips with {self.count()} cores"

    def conflicts(self, versions: Mapping[str, str]) -> list[str]:
        if "libneuronxla" in versions or is_stub(versions):
            return []
        return ["libneuronxla is not installed. Install torch-neuronx as the Neuron SDK's setup guide says."]

    def environment_for(self, settings: Settings, versions: Mapping[str, str]) -> dict[str, str]:
        if is_stub(versions):
            raise XlaDashError(STUB)
        if settings.precompile and not self._command(_PRECOMPILER):
            raise XlaDashError(f"{_PRECOMPILER} is not installed. It comes with AWS's own torch-neuronx.")
        given = self.environment.get("NEURON_CC_FLAGS", "")
        added = [
            flag
            for name, (flag, own) in _FLAGS.items()
            if getattr(settings, name) and not re.search(own, given)
        ]
        return self.environment | ({"NEURON_CC_FLAGS": " ".join([given, *added]).strip()} if added else {})

    def launcher(self, nprocs: int, precompile: bool) -> list[str]:
        """Not forks: the Neuron libraries read their rank as they are imported."""
        torchrun = [
            sys.executable,
            "-P",
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
        ]
        python = [sys.executable, "-P", "-m"]
        workers = [*torchrun, f"--nproc-per-node={nprocs}", "--no-python", *python] if nprocs > 1 else []
        return [str(self._command(_PRECOMPILER)), *(workers or python)] if precompile else workers

    def memory_gauge(self) -> MemoryGauge:
        return NeuronGauge(self)
