"""The CPU kernels on other processors, and their cache on disk."""

import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding, ir

from tests.workers.kernels.fingerprint import digests
from tf_actor.workers.kernels.cpu import simd, tile
from tf_actor.workers.kernels.cpu.backend import CpuKernels
from tf_actor.workers.kernels.cpu.compiler import KERNEL_SOURCES

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def native():
    """Computing it also fills the cache."""
    return digests(CpuKernels(1))


def fingerprint(*names, **environment):
    command = [sys.executable, "-m", "tests.workers.kernels.fingerprint", *names]
    ended = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 processor")
def test_avx2_gives_the_native_bits(native):
    avx2 = fingerprint(NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx,+avx2,+fma,+f16c")
    assert avx2["tile_rows"] == 6
    assert avx2["digests"] == native


def test_a_second_process_compiles_nothing(native):
    second = fingerprint()
    assert second["cache_hits"] == [1] * 7
    assert second["digests"] == native


def test_the_caches_hash_covers_every_module_that_kernels_take_constants_from():
    hashed = {path for pattern in KERNEL_SOURCES for path in ROOT.glob(pattern)}
    texts = "".join(path.read_text() for path in Path(tile.__file__).parent.glob("*.py"))
    modules = re.findall(r"^from tf_actor\.([\w.]+) import [^\n]*\b[A-Z]", texts, re.MULTILINE)
    assert {ROOT / f"{name.replace('.', '/')}.py" for name in modules} - hashed == {
        ROOT / "protocol/errors.py"
    }


def test_an_unwritable_cache_costs_only_time(native, tmp_path):
    (tmp_path / "file").touch()  # unlike a permission, this stops root too
    beside_sources = set(Path(tile.__file__).parent.rglob("*.nbi"))
    uncached = fingerprint("norm", XDG_CACHE_HOME=str(tmp_path / "file"))
    assert uncached["digests"]["norm"] == native["norm"]
    assert set(Path(tile.__file__).parent.rglob("*.nbi")) == beside_sources


@pytest.mark.thorough
def test_a_damaged_cache_costs_only_time(native, tmp_path):
    fingerprint("norm", XDG_CACHE_HOME=str(tmp_path))
    for path in tmp_path.rglob("*.nbc"):
        path.write_bytes(path.read_bytes()[:100])
    again = fingerprint("norm", XDG_CACHE_HOME=str(tmp_path))
    assert again["cache_hits"] == [0]
    assert again["digests"]["norm"] == native["norm"]


def arm_assembly(emit, *parameters):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(opt=2)
    except RuntimeError:
        pytest.skip("this llvmlite cannot target aarch64")
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), parameters), "probe")
    builder = ir.IRBuilder(function.append_basic_block())
    emit(builder, *function.args)
    builder.ret_void()
    module = binding.parse_assembly(str(function.module))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_assembly(module)


FLOATS, HALVES = simd.F32.as_pointer(), ir.IntType(16).as_pointer()
LIBRARY_CALL = re.compile(r"^\s+(bl|blr)\s", re.MULTILINE)


@pytest.mark.parametrize("storage", ["bfloat16", "float16", "float32", "int8", "fp8", "fp4"])
def test_the_tile_compiles_to_neon(monkeypatch, storage):
    for name, value in {"_REGISTER_LANES": 4, "_REGISTERS": 32, "TILE_ROWS": 12}.items():
        monkeypatch.setattr(tile, name, value)
    whole = simd.I64
    parameters = FLOATS, whole, whole, HALVES, whole, FLOATS, whole, simd.I1, HALVES, whole
    assembly = arm_assembly(getattr(tile, f"product_{storage}"), *parameters)
    assert len(re.findall(r"fmla\s+v\d+\.4s", assembly)) >= 8 * sum(range(1, 13))
    assert not LIBRARY_CALL.search(assembly)


def test_masks_and_float16_need_no_library_on_arm():
    def emit(builder, source, target, halves, count):
        vector = simd._load_masked(builder, source, count)
        simd._store_masked(builder, target, vector, count)
        builder.store(simd.load_half(builder, halves), source)
        simd._store_rounded(builder, halves, vector)

    assembly = arm_assembly(emit, FLOATS, FLOATS, HALVES, simd.I64)
    assert "fcvtn" in assembly
    assert not LIBRARY_CALL.search(assembly)
