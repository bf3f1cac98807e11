import os

import pytest

# Set before torch-xla is imported. The flags make compiles several times quicker, with equal counts.
os.environ.update(
    PJRT_DEVICE="CPU",
    XLA_FLAGS="--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    " --xla_cpu_use_fusion_emitters=false --xla_cpu_enable_fast_math=false"
    # Tests that use the device in this process start it before xla_dash could add this.
    " --xla_cpu_use_xnnpack=false",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Importing torch here sets variables, each of which would cost the next run a new warm parent.
    before = dict(os.environ)
    yield
    for name in os.environ.keys() - before.keys():
        del os.environ[name]


@pytest.fixture
def without_patch(monkeypatch):
    return lambda *names: monkeypatch.setenv("XLA_DASH_SKIP_PATCHES", ",".join(names))
