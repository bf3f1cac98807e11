"""Detection, against fake sysfs trees. Real torch-xla is never pointed at them."""

from pathlib import Path

import pytest

from xla_dash import XlaDashError, devices
from xla_dash.devices.neuron import Neuron
from xla_dash.devices.tpu import Tpu


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"{content}\n")


def tpu_host(root, chip, count):
    """The ids are those of torch-xla's `_internal/tpu.py`. Google's network card has the same vendor."""
    for slot, device in enumerate([*[chip] * count, "0x0042"]):
        write(f"sys/bus/pci/devices/{slot}/vendor", "0x1ae0")
        write(f"sys/bus/pci/devices/{slot}/device", device)
    return Tpu(root)


@pytest.mark.parametrize(
    ("chip", "count", "allowed"), [("0x0063", 8, [1, 8]), ("0x0063", 1, [1]), ("0x0027", 4, [1])]
)
def test_tpu_replica_counts(tmp_path, chip, count, allowed):
    tpu = tpu_host(tmp_path, chip, count)
    assert (tpu.count(), tpu.replica_counts()) == (count, allowed)
    assert devices.resolve_nprocs(tpu, "all", False) == devices.resolve_nprocs(tpu, None, True) == allowed[-1]
    assert devices.resolve_nprocs(tpu, None, False) == 1
    with pytest.raises(XlaDashError, match="--nprocs 2 is not possible here"):
        devices.resolve_nprocs(tpu, 2, False)


def test_neuron_replica_counts(tmp_path):
    for chip in range(16):
        write(f"sys/devices/virtual/neuron_device/neuron{chip}/core_count", 2)
    assert Neuron(tmp_path).replica_counts() == [1, 2, 8, 32]


def test_an_unknown_device_is_refused():
    with pytest.raises(XlaDashError, match="PJRT_DEVICE is 'CUDA'"):
        devices.detect({"PJRT_DEVICE": "CUDA"})
