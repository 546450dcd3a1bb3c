"""Stand-ins for what other machines have: a Spark's /sys, NVIDIA's driver, ssh and a large checkpoint."""

import json
from pathlib import Path

import pynvml

from tests.recipes import mock_nvml
from tests.support.server import planted

GIB = 1 << 30
PRO_6000 = "GPU-aa11", "NVIDIA RTX PRO 6000", (97887, 97000)
H100 = "GPU-bb22", "NVIDIA H100, PCIe", (81559, 80000)
SPARK = "GPU-cc33", "NVIDIA GB10", pynvml.NVML_ERROR_NOT_SUPPORTED
RUN_HERE = 'for last; do :; done; exec sh -c "$last"'
"""The body of an ssh for which every node is this machine."""


def write_script(path: Path, body: str) -> str:
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def install_driver(monkeypatch, folder: Path, *gpus, status=pynvml.NVML_SUCCESS):
    """This process and its children then see these GPUs."""
    monkeypatch.setattr(pynvml, "nvmlLib", mock_nvml.MockNvml(gpus, status))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    (folder / "driver").mkdir(exist_ok=True)
    source = f"{Path(mock_nvml.__file__).read_text()}\npynvml.nvmlLib = MockNvml({gpus}, {status})"
    (folder / "driver/sitecustomize.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", planted(folder / "driver")["PYTHONPATH"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return pynvml.nvmlLib


def write_hollow_model(folder: Path, size: int = 1 << 20, name: str = "model.safetensors", **config) -> Path:
    """A config, an empty tokenizer, and a sparse file in place of the weights."""
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 9} | shape | config))
    (folder / "tokenizer.json").write_text("{}")
    with (folder / name).open("wb") as weights:
        header = (
            json.dumps({"hollow": {"dtype": "U8", "shape": [size - 128], "data_offsets": [0, size - 128]}})
            .ljust(120)
            .encode()
        )
        weights.write(len(header).to_bytes(8, "little") + header)
        weights.truncate(size)
    return folder


def add_roce_device(root: Path, interface, slot, name, addresses=(), state="4: ACTIVE", product="0x1021"):
    """Each address gets a v1 and a v2 entry, after the link-local pair. Unused entries have no type."""
    function = root / "devices" / slot
    port = function / "infiniband" / name / "ports/1"
    for folder in (port / "gids", port / "gid_attrs/types", root / "class/net" / interface):
        folder.mkdir(parents=True)
    (root / "class/net" / interface / "device").symlink_to(function)
    (function / "vendor").write_text("0x15b3\n")
    (function / "device").write_text(f"{product}\n")
    (port / "state").write_text(f"{state}\n")
    gids = ["fe80::1", *(f"::ffff:{address}" for address in addresses)]
    entries = [(gid, kind) for gid in gids for kind in ("IB/RoCE v1", "RoCE v2")]
    for index, (gid, kind) in enumerate(entries):
        (port / f"gids/{index}").write_text(f"{gid}\n")
        (port / f"gid_attrs/types/{index}").write_text(f"{kind}\n")
    (port / f"gids/{len(entries)}").write_text("0000:0000:0000:0000:0000:0000:0000:0000\n")


def write_spark_sys(root: Path, own=("127.0.0.1",), twin=("127.0.1.1",), twin_state="4: ACTIVE") -> Path:
    """Two ports of two devices each. The loopback interface plays the first."""
    add_roce_device(root, "lo", "0000:01:00.0", "rocep1s0f0", own)
    add_roce_device(root, "enP2p1s0f0np0", "0002:01:00.0", "roceP2p1s0f0", twin, twin_state)
    add_roce_device(root, "enp1s0f1np1", "0000:01:00.1", "rocep1s0f1", ["127.0.2.1"])
    add_roce_device(root, "enP2p1s0f1np1", "0002:01:00.1", "roceP2p1s0f1", ["127.0.3.1"])
    return root
