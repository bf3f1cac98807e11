"""One module for each kind of XLA device. Detection never imports torch or starts a runtime."""

from __future__ import annotations

from collections.abc import Mapping

from xla_dash.devices.base import Device
from xla_dash.devices.cpu import Cpu
from xla_dash.devices.neuron import Neuron
from xla_dash.devices.tpu import Tpu
from xla_dash.errors import XlaDashError

_KINDS: dict[str, type[Device]] = {kind.name: kind for kind in (Tpu, Neuron, Cpu)}


def detect(environment: Mapping[str, str]) -> Device:
    name = environment.get("PJRT_DEVICE", "").upper()
    if not name:
        return next(device for kind in _KINDS.values() if (device := kind(environment)).count())
    if name not in _KINDS:
        raise XlaDashError(f"PJRT_DEVICE is {name!r}. Unset it, or set it to one of {', '.join(_KINDS)}.")
    return _KINDS[name](environment)


def resolve_nprocs(device: Device, nprocs: int | str | None, launches_itself: bool) -> int:
    allowed = device.replica_counts()
    if nprocs is None:
        # What torch_xla.launch does when left alone.
        return allowed[-1] if launches_itself and isinstance(device, Tpu) else 1
    if isinstance(nprocs, str):
        return min(allowed[-1], max(device.count(), 1))
    if nprocs not in allowed:
        raise XlaDashError(
            f"--nprocs {nprocs} is not possible here: {device.explain_counts()}."
            f" Choose from {', '.join(map(str, allowed))}."
        )
    return nprocs
