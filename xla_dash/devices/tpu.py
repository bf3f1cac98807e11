"""Cloud TPU. Written from torch-xla 2.9's source (`_internal/tpu.py`, `pjrt.py`); not run on hardware."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from xla_dash.devices.base import Device
from xla_dash.settings import Settings

_GOOGLE = "0x1ae0"
_V2_OR_V3 = "v2 or v3"
_CHIPS = {
    "0x0027": _V2_OR_V3,
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "7x",
}


class Tpu(Device):
    name = "TPU"
    title = "TPU"
    files = r"/dev/(accel|vfio/)\d+"
    selectors = ("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES")

    def _chips(self) -> list[str]:
        chips = []
        for slot in self.root.glob("sys/bus/pci/devices/*"):
            with contextlib.suppress(OSError, KeyError):
                if (slot / "vendor").read_text().strip() == _GOOGLE:
                    chips.append(_CHIPS[(slot / "device").read_text().strip()])
        return chips

    def _processes(self) -> int:
        chips = len(self._chips())
        with contextlib.suppress(KeyError, ValueError):
            return min(chips, math.prod(map(int, self.environment["TPU_PROCESS_BOUNDS"].split(","))))
        return chips

    def count(self) -> int:
        """A v2 or v3 chip is two devices, which torch-xla drives from two threads of one process."""
        return self._processes() * (2 if _V2_OR_V3 in self._chips() else 1)

    def replica_counts(self) -> list[int]:
        return sorted({1, max(1, self.count())})

    def explain_counts(self) -> str:
        return f"torch-xla uses one TPU device or all of them, and this host has {self.count()}"

    def describe(self) -> str:
        chips = self._chips()
        return f"TPU {chips[0]}, {len(chips)} on this host" if chips else "TPU, but sysfs shows no chip"

    def conflicts(self, versions: Mapping[str, str]) -> list[str]:
        found = []
        if not {"libtpu", "libtpu-nightly"} & versions.keys() and "TPU_LIBRARY_PATH" not in self.environment:
            found.append('libtpu is not installed. Run `pip install "torch_xla[tpu]"`.')
        if "tensorflow" in versions:
            found.append("TensorFlow takes the TPU when it is imported. Replace it with tensorflow-cpu.")
        if "TPU_NUM_DEVICES" in self.environment:
            found.append("torch-xla never reads TPU_NUM_DEVICES. Use --nprocs 1 or --nprocs all.")
        return found

    def spawn(self, replica: Callable[[int], int], nprocs: int, scratch: Path) -> dict[int, int]:
        from xla_dash.devices.spawners import launch_through_torch_xla

        # Kaggle sets these for one process that owns every chip, and torch-xla only fills in unset ones.
        if os.environ.get("TPU_PROCESS_ADDRESSES") == "local":
            for name in ("TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID"):
                os.environ.pop(name, None)
        return launch_through_torch_xla(replica)

    def prepare_replica(self, rank: int, settings: Settings) -> None:
        """Keep compiled graphs between runs. Not in a trial, whose purpose is to time them."""
        import torch_xla

        if settings.steps is None and "XLA_PERSISTENT_CACHE_PATH" not in os.environ:
            home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
            cache = home / "xla_dash" / f"tpu-{torch_xla.__version__}" / f"rank-{rank}"
            with contextlib.suppress(OSError):
                cache.mkdir(parents=True, exist_ok=True)
                # All that xr.initialize_cache does, so the target's own call still wins.
                os.environ["XLA_PERSISTENT_CACHE_PATH"] = str(cache)
