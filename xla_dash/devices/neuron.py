"""AWS Trainium. Written from torch-xla 2.9's source (`_internal/neuron.py`); not yet run on one."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from xla_dash.devices.base import Device

# Worker counts that AWS documents, by the instance's number of cores.
_DOCUMENTED_COUNTS = {2: [1, 2], 32: [1, 2, 8, 32], 64: [1, 4, 16, 64]}


class Neuron(Device):
    name = "NEURON"

    def count(self) -> int:
        files = self.root.glob("sys/devices/virtual/neuron_device/neuron*/core_count")
        return sum(int(file.read_text()) for file in files)

    def replica_counts(self) -> list[int]:
        return _DOCUMENTED_COUNTS.get(self.count(), [1])

    def explain_counts(self) -> str:
        return f"Neuron allows only some worker counts on {self.count()} cores"

    def launch(self, replica: Callable[[int], None], nprocs: int, scratch: Path) -> None:
        from torch_xla._internal import neuron, pjrt

        from xla_dash.devices.forking import fork_replicas

        os.environ["NEURONCORE_NUM_DEVICES"] = str(nprocs)
        neuron.num_local_processes()  # Sets the variables by which the workers find each other.

        def joined(rank: int) -> None:
            os.environ["LOCAL_RANK"] = str(rank)  # Accelerate reads it on every device but the TPU.
            pjrt.initialize_multiprocess(rank, nprocs)
            replica(rank)

        fork_replicas(joined, nprocs)
