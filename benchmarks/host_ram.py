"""Peak host RAM with XLM-R base, against plain spawned processes, and how well it is foreseen.

    python benchmarks/host_ram.py

Both arms run xlm_r_head.py, and the same loop here sums the PSS of each arm's whole process tree.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

import xla_dash
from xla_dash import ram_forecast
from xla_dash.units import format_bytes

WORKLOAD = Path(__file__).with_name("xlm_r_head.py").absolute()
# A peak depends on which copies happen to overlap, by half a GiB from one run to the next.
ROUNDS = 3


def peak_of(*arguments: object) -> int:
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process, peak = psutil.Popen([sys.executable, *map(str, arguments)], **quiet), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        time.sleep(0.02)
    assert process.returncode == 0
    return peak


def main() -> None:
    os.environ["PJRT_DEVICE"] = "CPU"
    model = snapshot_download(
        "FacebookAI/xlm-roberta-base", allow_patterns=["config.json", "model.safetensors"]
    )
    print("| nprocs | Spawned | Ours | Without the device's weights | Ratio | Forecast from nprocs 1 |")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for nprocs in (1, 2, 4):
            watched = ("-m", "xla_dash", "run", "--nprocs", nprocs, "--out")
            pairs = [
                (
                    peak_of(WORKLOAD, model, "--spawn", nprocs),
                    peak_of(*watched, f"{nprocs}-{n}", WORKLOAD, model),
                )
                for n in range(ROUNDS)
            ]
            theirs, ours = map(statistics.median, zip(*pairs, strict=True))
            run = xla_dash.load(f"{nprocs}-0")
            on_device = nprocs * run.record.ranks[0].facts.weight_bytes
            foreseen = ram_forecast.forecast(xla_dash.load("1-0").record, run.settings).bytes
            error = f"{foreseen / run.summary['peak_host_bytes'] - 1:+.0%}" if nprocs > 1 else ""
            rest = f"{format_bytes(ours - on_device)} against {format_bytes(theirs - on_device)}"
            each = sorted((one - on_device) / (other - on_device) for other, one in pairs)
            ratio = f"{(ours - on_device) / (theirs - on_device):.2f} ({each[0]:.2f} to {each[-1]:.2f})"
            print(
                "|",
                nprocs,
                "|",
                " | ".join([format_bytes(theirs), format_bytes(ours), rest, ratio, error]),
                "|",
            )


if __name__ == "__main__":
    main()
