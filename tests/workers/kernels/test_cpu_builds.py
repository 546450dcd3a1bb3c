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
from tests.workers.kernels.harness import activations, assert_same_bits, linear
from tests.workers.kernels.test_rows import stored_matrix
from tf_actor.workers.formats.quantised import Encoding
from tf_actor.workers.kernels.cpu import floats, integers, matmul, simd, tile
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
    assert second["cache_hits"] == [1] * 16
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


def assembly_of(emit, *parameters, triple="aarch64-unknown-linux-gnu", cpu=""):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple(triple).create_target_machine(cpu, opt=2)
    except RuntimeError:
        pytest.skip(f"this llvmlite cannot target {triple}")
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
LIBRARY_CALL = re.compile(r"^\s+(blr|bl\s+(?!\.?L?tile_))", re.MULTILINE)
OPERANDS = FLOATS, simd.I64, simd.I64, HALVES, simd.I64, simd.I64, FLOATS, simd.I64, simd.I1, HALVES, simd.I64


def with_registers(monkeypatch, lanes):
    for name, value in {"REGISTER_LANES": lanes, "_REGISTERS": 32, "TILE_ROWS": 12}.items():
        monkeypatch.setattr(tile, name, value)
    monkeypatch.setattr(integers, "_LANES", lanes)


@pytest.mark.parametrize(
    "product",
    [
        each
        for each in dict.fromkeys([*matmul.PRODUCTS.values(), floats.UNSCALED_FP8])
        if each != integers.INT4
    ],
    ids=lambda each: each.name,
)
def test_the_tile_compiles_to_neon(monkeypatch, product):
    with_registers(monkeypatch, 4)
    assembly = assembly_of(tile.define_product("tile", product.emit_pass, 12).function, *OPERANDS)
    assert len(re.findall(r"fmla\s+v\d+\.4s", assembly)) >= 8 * sum(range(1, 13))
    assert not LIBRARY_CALL.search(assembly)


def test_int4_compiles_to_neon_and_avx512(monkeypatch):
    emit = tile.define_product("tile", integers.INT4.emit_pass, 8).function
    with_registers(monkeypatch, 16)
    monkeypatch.setattr(integers, "_VECTOR_REGISTER", "v")
    assembly = assembly_of(emit, *OPERANDS, triple="x86_64-unknown-linux-gnu", cpu="skylake-avx512")
    assert len(re.findall(r"vpmaddubsw.*zmm", assembly)) == 16 * sum(range(1, 9))
    with_registers(monkeypatch, 4)
    monkeypatch.setattr(integers, "_VECTOR_REGISTER", "w")
    assembly = assembly_of(emit, *OPERANDS)
    assert re.search(r"[su]m(ul|la)l", assembly) and not LIBRARY_CALL.search(assembly)


def test_int4_without_x86s_instructions_gives_the_same_bits(monkeypatch):
    kernels, stored = CpuKernels(1), stored_matrix(83, 320, Encoding.INT4)[0]
    x, weight = activations(kernels, 11, 320), kernels.pack(stored)
    native = linear(kernels, x, weight)
    monkeypatch.setattr(integers, "_LANES", 4)
    monkeypatch.setitem(
        matmul.PRODUCTS, Encoding.INT4, tile.define_product("portable_int4", integers.INT4.emit_pass, 2)
    )
    assert_same_bits(linear(kernels, x, weight), native)


def test_masks_and_float16_need_no_library_on_arm():
    def emit(builder, source, target, halves, count):
        vector = simd._load_masked(builder, source, count)
        simd._store_masked(builder, target, vector, count)
        builder.store(simd.load_half(builder, halves), source)
        simd._store_rounded(builder, halves, vector)

    assembly = assembly_of(emit, FLOATS, FLOATS, HALVES, simd.I64)
    assert "fcvtn" in assembly
    assert not LIBRARY_CALL.search(assembly)
