import ctypes
import threading
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from tests.recipes.machines import H100, PRO_6000, SPARK, install_driver
from tf_actor.recipes.setup import devices
from tf_actor.recipes.setup.devices import Gpu, resolve_device, visible_gpus


@pytest.mark.parametrize(
    ("chosen", "free_mebibytes"),
    [
        (None, [97000, 80000]),
        ("1, 0", [80000, 97000]),
        ("GPU-bb", [80000]),
        ("0,7,1", [97000]),
        ("GPU-", []),
        ("-1", []),
        ("", []),
    ],
)
def test_cuda_visible_devices_chooses_and_orders(monkeypatch, tmp_path, chosen, free_mebibytes):
    driver = install_driver(monkeypatch, tmp_path, PRO_6000, H100)
    environment = {} if chosen is None else {"CUDA_VISIBLE_DEVICES": chosen}
    assert [gpu.memory >> 20 for gpu in visible_gpus(environment)] == free_mebibytes
    assert driver.sessions == 0


def test_a_spark_has_the_hosts_memory(monkeypatch, tmp_path):
    install_driver(monkeypatch, tmp_path, SPARK)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5, total=9))
    assert visible_gpus() == [Gpu("NVIDIA GB10", memory=5, total_memory=9, unified=True)]


def test_a_gpu_whose_memory_mig_hides_is_still_a_gpu(monkeypatch, tmp_path):
    install_driver(monkeypatch, tmp_path, ("GPU-ee55", "NVIDIA A100", pynvml.NVML_ERROR_NO_PERMISSION))
    assert [gpu.name for gpu in visible_gpus()] == ["NVIDIA A100"]


def test_a_broken_or_missing_driver_means_no_gpu(monkeypatch, tmp_path):
    install_driver(monkeypatch, tmp_path, H100, status=pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    assert visible_gpus() == []
    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "CDLL", lambda name: ctypes.CDLL(str(tmp_path / name)))
    assert visible_gpus() == []


def test_a_driver_that_hangs_means_no_gpu(monkeypatch, tmp_path):
    driver = install_driver(monkeypatch, tmp_path, H100)
    over = threading.Event()
    driver.nvmlInitWithFlags = lambda flags: over.wait() and pynvml.NVML_ERROR_TIMEOUT
    monkeypatch.setattr(devices, "_DRIVER_SECONDS", 0.01)
    assert visible_gpus() == []
    over.set()


@pytest.mark.parametrize(
    ("cuda", "rows", "expected"),
    [("'13.0'", [SPARK], "cuda"), ("None", [SPARK], "cpu"), ("'13.0'", [], "cpu")],
)
def test_auto_needs_a_gpu_and_a_cuda_build(monkeypatch, tmp_path, cuda, rows, expected):
    install_driver(monkeypatch, tmp_path, *rows)
    (tmp_path / "version.py").write_text(f"__all__ = ['cuda']\ncuda: Optional[str] = {cuda}\nhip = '6.0'\n")
    monkeypatch.setattr(devices, "find_spec", lambda name: SimpleNamespace(origin=tmp_path / "__init__.py"))
    assert [resolve_device(name) for name in ("auto", "cpu", "cuda")] == [expected, "cpu", "cuda"]
