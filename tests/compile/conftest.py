import importlib.metadata

import pytest


@pytest.fixture
def dumps(monkeypatch, tmp_path):
    """The folder where Mosaic GPU leaves the code of what it compiles, and its reports."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    return tmp_path


@pytest.fixture
def disassembler():
    if not any(importlib.metadata.distributions(name="nvidia-cuda-nvdisasm")):
        pytest.skip("needs the plugin extra's disassembler")
