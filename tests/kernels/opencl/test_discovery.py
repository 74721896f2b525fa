import os
import subprocess
import sys
from types import SimpleNamespace

import pyopencl as cl
import pytest

from gemmserve.kernels.opencl import discover
from gemmserve.kernels.opencl.runtime import discovery
from tests.kernels.opencl.devices import first_device

GPU, CPU = cl.device_type.GPU, cl.device_type.CPU


def platform(name, *devices):
    result = SimpleNamespace(name=name)
    sizes = {"global_mem_size": 8 << 30, "max_mem_alloc_size": 2 << 30}
    common = {"vendor": "A", "platform": result, "driver_version": "1", "available": True, **sizes}
    result.get_devices = lambda: [
        SimpleNamespace(name=model, type=kind, **common) for model, kind in devices
    ]
    return result


@pytest.fixture
def gpu_is_visible(monkeypatch, tmp_path):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(discovery, "_drivers_are_hidden", lambda: False)
    monkeypatch.setattr(discovery, "_DEVICE_FOLDER", tmp_path)


def raise_error():
    raise cl.LogicError("no platform")


def test_each_device_is_listed_once_and_twin_cards_both(monkeypatch, gpu_is_visible):
    cards = platform("cards", ("card", GPU), ("card", GPU))
    broken = SimpleNamespace(name="broken", get_devices=raise_error)
    versions = platform("host", ("cpu 3.0", CPU)), platform("host", ("cpu 3.1", CPU))
    monkeypatch.setattr(cl, "get_platforms", lambda: [*versions, broken, cards, cards])
    found = discover()
    assert [info.name for info in found.devices] == ["card", "card", "cpu 3.0"]
    assert found.problem is None
    assert [info.name for info in discover(gpus_only=True).devices] == ["card", "card"]


def test_a_gpu_without_a_driver_is_explained(monkeypatch, gpu_is_visible):
    monkeypatch.setattr(cl, "get_platforms", raise_error)
    found = discover()
    assert not found.devices
    assert "nvidia.icd" in found.problem


def test_a_driver_that_fails_is_named(monkeypatch, gpu_is_visible):
    broken = SimpleNamespace(name="Brand X", get_devices=raise_error)
    monkeypatch.setattr(cl, "get_platforms", lambda: [broken])
    assert "Brand X offers no device" in discover(gpus_only=True).problem


def test_pocl_without_a_cache_folder_is_explained(tmp_path):
    if first_device().platform != discovery.POCL:
        pytest.skip("the first device is not PoCL's")
    (tmp_path / "file").touch()
    folder = str(tmp_path / "file" / "cache")
    script = "from gemmserve.kernels.opencl import discover; print(discover().problem)"
    env = os.environ | {"POCL_CACHE_DIR": folder}
    said = subprocess.check_output([sys.executable, "-c", script], text=True, env=env)
    assert folder in said and "POCL_CACHE_DIR" in said
    assert "GPU" not in said


def test_an_empty_vendors_folder_hides_every_driver(monkeypatch, tmp_path):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    assert not discover().devices


def test_looking_for_gpus_where_there_are_none_loads_no_driver(tmp_path):
    script = f"""
import pathlib, sys
from gemmserve.kernels.opencl.runtime import discovery
discovery._DEVICE_FOLDER = pathlib.Path({str(tmp_path)!r})
print(discovery.discover(gpus_only=True).problem, "pyopencl" in sys.modules)
"""
    said = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert said.startswith("No GPU is visible")
    assert said.endswith("False\n")
