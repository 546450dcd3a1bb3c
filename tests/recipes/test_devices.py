from types import SimpleNamespace

import psutil
import pytest

from tests.recipes.machines import H100, PRO_6000, SPARK, install_nvidia_smi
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
    install_nvidia_smi(monkeypatch, tmp_path, PRO_6000, H100)
    environment = {} if chosen is None else {"CUDA_VISIBLE_DEVICES": chosen}
    assert [gpu.memory >> 20 for gpu in visible_gpus(environment)] == free_mebibytes


def test_a_spark_has_the_hosts_memory(monkeypatch, tmp_path):
    install_nvidia_smi(monkeypatch, tmp_path, SPARK)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5, total=9))
    assert visible_gpus() == [Gpu("NVIDIA GB10", memory=5, total_memory=9, unified=True)]


def test_a_broken_or_missing_driver_means_no_gpu(monkeypatch, tmp_path):
    install_nvidia_smi(monkeypatch, tmp_path, "NVIDIA-SMI has failed", status=9)
    assert visible_gpus() == []
    monkeypatch.setenv("PATH", str(tmp_path))
    assert visible_gpus() == []


@pytest.mark.parametrize(
    ("cuda", "rows", "expected"),
    [("'13.0'", [SPARK], "cuda"), ("None", [SPARK], "cpu"), ("'13.0'", [], "cpu")],
)
def test_auto_needs_a_gpu_and_a_cuda_build(monkeypatch, tmp_path, cuda, rows, expected):
    install_nvidia_smi(monkeypatch, tmp_path, *rows)
    (tmp_path / "version.py").write_text(f"__all__ = ['cuda']\ncuda: Optional[str] = {cuda}\nhip = '6.0'\n")
    monkeypatch.setattr(devices, "find_spec", lambda name: SimpleNamespace(origin=tmp_path / "__init__.py"))
    assert [resolve_device(name) for name in ("auto", "cpu", "cuda")] == [expected, "cpu", "cuda"]
