"""The Trainium module against fake sysfs trees, commands and logs, after the Neuron SDK 2.32's documents.

Real torch-xla is never pointed at them. Where a test trains, the device is the CPU one.
"""

import json
import os
from pathlib import Path

import pytest
from helpers import is_gone, script, train, until, write

import xla_dash
from xla_dash import XlaDashError
from xla_dash.devices.cpu import Cpu
from xla_dash.devices.neuron import Neuron
from xla_dash.settings import Settings

SYSFS = "sys/devices/virtual/neuron_device"


def neuron_host(chips, cores=2, **variables):
    """The tree of `neuron-sysfs-user-guide.rst`. Core n holds n + 1 KiB in each of two categories."""
    for chip in range(chips):
        write(f"{SYSFS}/neuron{chip}/core_count", cores)
        for core in range(cores):
            for category in ("tensors", "model_code"):
                counter = f"{SYSFS}/neuron{chip}/neuron_core{core}/stats/memory_usage/device_mem/{category}"
                write(f"{counter}/total", 1024 * (chip * cores + core + 1))
                write(f"{counter}/present", 7)
    return Neuron(variables, Path.cwd())


def command(name, body):
    write(f"opt/aws/neuron/bin/{name}", f"#!/bin/sh\n{body}").chmod(0o755)


def list_as_trn2():
    """The fields of `neuron-ls.rst`."""
    chip = {"nc_count": 4, "logical_neuroncore_config": 2, "memory_size": 96 * 2**30, "neuron_processes": []}
    command("neuron-ls", f"echo '{json.dumps([{'neuron_device': n, **chip} for n in range(16)])}'")


@pytest.mark.parametrize(("chips", "allowed"), [(1, [1, 2]), (16, [1, 2, 8, 32]), (6, [1, 12])])
def test_worker_counts(chips, allowed):
    """Those of `mlp.rst`. On an instance that it leaves out, one core or all."""
    assert neuron_host(chips).replica_counts() == allowed


def test_logical_cores_and_visible_cores():
    list_as_trn2()
    assert neuron_host(16, cores=8).replica_counts() == [1, 4, 16, 64]
    assert neuron_host(16, cores=8, NEURON_RT_VISIBLE_CORES="0-2,7").replica_counts() == [1, 4]
    command("neuron-ls", "echo not JSON")
    assert neuron_host(16, cores=8).count() == 128


def test_memory_is_the_ranks_own_core(monkeypatch):
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "21")
    assert neuron_host(16).memory_gauge().read(None, True, int) == 2 * 22 * 1024
    list_as_trn2()
    gauge = neuron_host(16, cores=8).memory_gauge()
    assert (gauge.read(None, True, int), gauge.limit) == (2 * (43 + 44) * 1024, 24 * 2**30)
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "99")
    with pytest.raises(FileNotFoundError, match="no memory figures for core 99"):
        neuron_host(16, cores=8).memory_gauge().read(None, True, int)


@pytest.mark.parametrize(
    ("given", "flags"),
    [
        ("", "--model-type=transformer -O1"),
        ("--cache_dir=/x-O", "--cache_dir=/x-O --model-type=transformer -O1"),
        ("--optlevel 3 --model-type generic", "--optlevel 3 --model-type generic"),
        ("-O2", "-O2 --model-type=transformer"),
    ],
)
def test_flags_never_override_the_users(given, flags):
    """Spelled as in the neuronx-cc reference."""
    wanted = Settings(neuron_transformer=True, neuron_o1=True)
    assert neuron_host(1, NEURON_CC_FLAGS=given).environment_for(wanted, {})["NEURON_CC_FLAGS"] == flags


def test_the_stub_and_options_on_another_device_are_refused():
    with pytest.raises(XlaDashError, match="placeholder from the default index"):
        neuron_host(1).environment_for(Settings(), {"torch-neuronx": "1.0"})
    with pytest.raises(XlaDashError, match="--precompile is for Trainium"):
        xla_dash.run(script(""), precompile=True)


def test_the_compilers_log_tells_cache_hits_from_compiles():
    """The lines of `neuron-caching.rst`, printed while the CPU compiler is really at work."""
    run = xla_dash.run(
        script("""
        import threading, time, torch_xla.debug.metrics as met
        def log(line, before):
            while (met.counter_value("UncachedCompile") or 0) == before: time.sleep(0.01)
            time.sleep(0.2); print(line)
        model = torch.nn.Sequential(*(torch.nn.Linear(4 + n, 5 + n) for n in range(40))).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for rows, line in enumerate(["Compiler status PASS", "||NCC_WRAPPER||: Using a cached neff"]):
            threading.Thread(target=log, args=(line, rows)).start()
            model(torch.randn(2 + rows, 4).to(device)).sum().backward()
            optimizer.step(); optimizer.zero_grad(); torch_xla.sync()
        """)
    )
    summary = xla_dash.load(run.path).summary
    assert (summary["compiles"], summary["cache_hits"]) == (1, 1)


@pytest.fixture
def launched_like_trainium(monkeypatch):
    """Real torchrun, and a precompiler that does what `pytorch-neuron-parallel-compile.rst` says of it."""
    command("neuron_parallel_compile", 'NEURON_EXTRACT_GRAPHS_ONLY=1 "$@" && echo "Total graphs: 3"')
    neuron = neuron_host(1)

    def detect(environment):
        cpu = Cpu(environment)
        cpu.launcher = neuron.launcher
        cpu.environment_for = Neuron(environment, Path.cwd()).environment_for
        return cpu

    monkeypatch.setattr("xla_dash.devices.detect", detect)


def test_torchrun_starts_a_notebooks_function_and_stop_ends_it(launched_like_trainium):
    def fit():
        import torch
        import torch_xla.core.xla_model as xm

        print("pid", os.getpid(), os.environ["LOCAL_WORLD_SIZE"], "TORCHELASTIC_RUN_ID" in os.environ)
        model = torch.nn.Linear(4, 1).to("xla")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        while True:
            model(torch.randn(8, 4).to("xla")).pow(2).mean().backward()
            xm.optimizer_step(optimizer, barrier=True)
            optimizer.zero_grad()

    run = xla_dash.run(fit, nprocs=2, background=True)
    until(lambda: all(rank.steps > 3 for rank in run.record.ranks) or run.status != "running")
    assert run.stop().status == "stopped"
    workers = [line.split() for line in run.output.splitlines() if line.startswith("pid")]
    assert [words[2:] for words in workers] == [["2", "True"]] * 2
    assert all(is_gone(int(words[1])) for words in workers)
    assert run.result.weight.shape == (1, 4)


def test_precompiling_visits_each_bucket_and_keeps_no_dummy_value(launched_like_trainium):
    args = ("classify", "--rows", "64", "--save_strategy", "steps", "--save_steps", "2", "--evaluate")
    run = train("trainer", *args, precompile=True, buckets=[32, 36, 40])
    assert "Total graphs: 3" in run.output
    trained = [event for event in run.record.ranks[0].compiles if event.during == "training"]
    assert {event.shapes["input_ids"][1] for event in trained} == {32, 36, 40}
    assert (run.steps, len(run.record.loss), list(run.record.ranks[0].values)) == (8, 0, ["loss"])
    assert not [*Path().rglob("*.safetensors"), *Path().rglob("*.pt")]
    assert run.notes == [
        "The graphs are compiled, and nothing was trained. Train with `--buckets 32,36,40` to use them."
    ]
