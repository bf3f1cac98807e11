"""What a bug report needs to say about this machine, and what is known to break on it."""

from __future__ import annotations

import ctypes.util
import os
import platform
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from xla_dash import devices, self_test
from xla_dash.devices import neuron
from xla_dash.devices.base import Device
from xla_dash.errors import XlaDashError
from xla_dash.launch import memory, provenance
from xla_dash.redaction import Redactor
from xla_dash.settings import Parser
from xla_dash.units import format_bytes

_PACKAGES = (
    *("xla-dash", "torch", "torch-xla", "libtpu", "torch-neuronx", "libneuronxla", "neuronx-cc"),
    *("transformers", "accelerate", "fairseq", "numpy", "ipywidgets", "anywidget", "plotly", "ipykernel"),
)
_LEAST_DISK_BYTES = 2**30


def _host() -> str:
    if "KAGGLE_KERNEL_RUN_TYPE" in os.environ:
        return "Kaggle"
    return "Colab" if "COLAB_RELEASE_TAG" in os.environ else platform.platform()


def conflicts(device: Device, versions: Mapping[str, str]) -> Iterator[str]:
    try:
        provenance.require_torch_xla(versions)
    except XlaDashError as error:
        yield str(error)
    if not sysconfig.get_config_var("Py_ENABLE_SHARED") and not ctypes.util.find_library(
        f"python{sysconfig.get_python_version()}"
    ):
        yield "torch-xla needs a shared libpython. Add the folder that has it to LD_LIBRARY_PATH."
    if neuron.is_stub(versions):
        yield neuron.STUB
    yield from device.conflicts(versions)
    if holder := device.holder():
        yield f"Process {holder[0]} ({holder[1]}) holds the device. End it, or use --here in it."
    for name in ("XLA_USE_BF16", "XLA_DOWNCAST_BF16"):
        if device.environment.get(name) == "1":
            yield f"{name} makes weights bf16, which rounds small updates away. Use --bf16 in its place."
    if shutil.disk_usage(".").free < _LEAST_DISK_BYTES:
        yield "This folder's disk is nearly full. Make room, or give --out a folder elsewhere."


def describe() -> str:
    """Starts no runtime, so it takes no chip."""
    device, versions = devices.detect(os.environ), provenance.installed_versions()
    variables = provenance.xla_variables(os.environ, Redactor((), os.environ))
    rows = {
        "Host": _host(),
        "Python": sys.version.split()[0],
        "Device": device.describe(),
        "nprocs": f"{', '.join(map(str, device.replica_counts()))}: {device.explain_counts()}",
        "Host RAM": f"{format_bytes(memory.host_limit())} limit, {memory.free_share():.0%} free",
        "Disk": f"{format_bytes(shutil.disk_usage(Path.cwd()).free)} free",
        "Packages": ", ".join(f"{name} {versions[name]}" for name in _PACKAGES if name in versions),
        "Variables": " ".join(f"{name}={value!r}" for name, value in variables.items()) or "none",
    }
    found = [f"Conflict: {conflict}" for conflict in conflicts(device, versions)]
    return "\n".join(
        [*(f"{label:<11}{value}" for label, value in rows.items()), "", *(found or ["No known conflict."])]
    )


def examine(words: Sequence[str]) -> int:
    """print the device, versions, limits and known conflicts"""
    parser = Parser(prog="xla-dash doctor", description=examine.__doc__)
    parser.add_argument("--check", action="store_true", help="also test every probe and toggle, in a minute")
    options = parser.parse_args(words)
    print(describe(), flush=True)
    passed = True
    for name, is_fine, evidence in self_test.run_checks() if options.check else ():
        print(f"{'ok' if is_fine else 'FAILED':<8}{name:<15}{evidence}", flush=True)
        passed &= is_fine
    return int(not passed)
