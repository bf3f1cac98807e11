"""Cloud TPU. Written from torch-xla 2.9's source (`_internal/tpu.py`, `pjrt.py`); not yet run on one."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from xla_dash.devices.base import Device

_GOOGLE = "0x1ae0"
_V2_OR_V3 = "0x0027"
_CHIPS = {_V2_OR_V3, "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
# Kaggle sets these for one process that owns every chip.
_SINGLE_PROCESS_VARIABLES = ("TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID")


class Tpu(Device):
    name = "TPU"

    def _chips(self) -> list[str]:
        vendors = self.root.glob("sys/bus/pci/devices/*/vendor")
        ids = [v.with_name("device").read_text().strip() for v in vendors if v.read_text().strip() == _GOOGLE]
        return [chip for chip in ids if chip in _CHIPS]

    def count(self) -> int:
        return len(self._chips())

    def replica_counts(self) -> list[int]:
        return [1] if self.count() < 2 or _V2_OR_V3 in self._chips() else [1, self.count()]

    def explain_counts(self) -> str:
        if _V2_OR_V3 in self._chips():
            return "TPU v2 and v3 run two replicas in a process, which xla_dash cannot watch"
        return f"torch-xla uses one TPU chip or all of them, and this host has {self.count()}"

    def launch(self, replica: Callable[[int], None], nprocs: int, scratch: Path) -> None:
        from torch_xla._internal import pjrt

        from xla_dash.devices.forking import fork_replicas

        for name in _SINGLE_PROCESS_VARIABLES:
            os.environ.pop(name, None)

        def joined(rank: int) -> None:
            # What torch_xla.launch does in each of its processes, and under torchrun.
            pjrt.initialize_multiprocess(rank, nprocs)
            replica(rank)

        fork_replicas(joined, nprocs)
