"""Every Triton kernel compiles in bfloat16 for the GPUs that we serve, at real sizes and within its budget."""

import re
from collections import defaultdict
from statistics import mean
from typing import NamedTuple

import pytest

from tests.compiled.estimates import least_seconds
from tests.compiled.report import Report, compile_model
from tests.compiled.targets import DEEPSEEK, GPUS, MODELS, Gpu, Model
from tests.support.interpreter import needs_triton
from tf_actor.protocol.families.deepseek.shape import DeepSeekSpec, engram_of
from tf_actor.protocol.families.formats import Exl3
from tf_actor.protocol.families.gemma4.shape import Gemma4Spec
from tf_actor.protocol.families.qwen3_5.shape import Qwen35Spec
from tf_actor.workers.formats.quantised import Encoding
from tf_actor.workers.formats.trellis import HASHES

pytestmark = [pytest.mark.timeout(900), needs_triton]

QUICK = ("gpt-oss-120b", "H100")
PAIRS = [
    *((name, model.gpu) for name, model in MODELS.items()),
    (DEEPSEEK, "H100"),
    ("Llama-3.1-8B", "DGX Spark"),
    ("Gemma-4-31B in NVFP4", "H100"),
]
# In a tile of 16 rows, as a round has, and for up to 64 rows of any larger one.
INSTRUCTIONS_A_WEIGHT = {
    "bfloat16": (2, 4),
    **dict.fromkeys(Encoding, (6, 12)),
    Encoding.UINT8: (6.5, 12),
    "EXL3": (8, 12.5),
    "EXL3 of over four bits": (8.5, 13),
    "EXL3 in an older codebook": (10.5, 15.5),
}
SPILLED_BYTES = {"attend": 176, "attend_decoding": 48, "attend_latents": 96, "pick": 32, "find_floor": 16}


class Compiled(NamedTuple):
    model: Model
    gpu: Gpu
    report: Report


@pytest.fixture(
    scope="module",
    params=[QUICK, *(pytest.param(pair, marks=pytest.mark.thorough) for pair in PAIRS)],
    ids=" on ".join,
)
def compiled(request):
    model, gpu = request.param
    return Compiled(MODELS[model], GPUS[gpu], compile_model(model, gpu))


def products(compiled):
    found = [variant for variant in compiled.report.variants if variant.is_product]
    assert {16, 64} <= {variant.constants["ROWS"] for variant in found}
    return found


def format_of(variant):
    if variant.name == "multiply_trellis":
        if variant.constants["CODEBOOK"] != [*HASHES].index("mul1"):
            return "EXL3 in an older codebook"
        return "EXL3 of over four bits" if variant.constants["IS_WIDE"] else "EXL3"
    return variant.constants["ENCODING"] or "bfloat16"


def is_squeezed(variant):
    """Narrow heads' attention is held to half the registers, which an H100 runs faster although some are spilled."""
    return variant.name == "attend" and variant.constants["WARP_GROUPS"] and variant.constants["WIDTH"] <= 64


def is_wide(variant):
    """What such a head has folded is spilled, and touched once for each segment."""
    return variant.name in ("attend", "attend_decoding") and variant.constants["WIDTH"] > 128


def is_wide_by_groups(variant):
    """An H100 prefills these 1.7 times as fast as in tiles that are small enough to spill nothing in the loop."""
    return is_wide(variant) and variant.constants["WARP_GROUPS"]


def most_loop_spills(variant):
    if not is_wide_by_groups(variant):
        return 12 * is_squeezed(variant)
    # A decode step must share its chunk's tiling here, which costs its attention about a tenth.
    return 136 if variant.name == "attend_decoding" and variant.constants["WIDTH"] > 256 else 16


def most_spilled_bytes(variant):
    if is_wide_by_groups(variant):
        return 1200
    if is_squeezed(variant) or is_wide(variant):
        return 288
    return SPILLED_BYTES.get(variant.name, 16 * variant.is_product)


def test_the_warm_up_compiles_all_that_serving_needs(compiled):
    assert compiled.report.late == []


def test_shared_memory_fits_and_nothing_is_atomic(compiled):
    for variant in compiled.report.variants:
        assert variant.shared_bytes <= compiled.gpu.shared_bytes and not variant.has_atomics, variant


def test_product_and_attention_loops_hardly_spill(compiled):
    looping = [variant for variant in compiled.report.variants if variant.dots]
    assert {variant.name for variant in looping} & {"attend", "attend_latents"}
    for variant in looping:
        assert variant.loop_products > 0 and variant.loop_spills <= most_loop_spills(variant), variant


def test_little_is_spilled_outside_those_loops(compiled):
    for variant in compiled.report.variants:
        most = most_spilled_bytes(variant)
        is_tight = compiled.gpu.capability < 90 or compiled.model.spec.vocab_size > 240_000
        most += 32 * (variant.name == "conclude" and is_tight)
        assert variant.spilled_bytes <= most, variant


def test_instructions_a_weight(compiled):
    for variant in products(compiled):
        few, many = INSTRUCTIONS_A_WEIGHT[format_of(variant)]
        rows = variant.constants["ROWS"]
        assert variant.instructions_a_weight <= (few if rows == 16 else many * max(1, rows / 64)), variant


def test_launches_and_collectives_of_a_layer(compiled):
    spec, layers = compiled.model.spec, compiled.report.decode[1:-1]
    assert len(layers) == spec.layers
    most = 40 if isinstance(spec, DeepSeekSpec) else 18 if spec.experts else 13
    most += 8 * (isinstance(spec, Gemma4Spec) and bool(spec.experts))  # its dense MLP, and more norms
    most += 3 * isinstance(spec, Qwen35Spec)  # its gates and its decays
    # A reordered product copies its inputs first. In EXL3 each matrix is apart, and takes up to three launches.
    most += 5 * bool(compiled.report.named("reorder"))
    most += 12 * (isinstance(spec.formats.layers, Exl3) and not isinstance(spec, DeepSeekSpec))
    assert mean(layer.count for layer in layers) <= most
    tabled = engram.layers if (engram := engram_of(spec)) else ()
    sums = 3 if isinstance(spec, Gemma4Spec) and spec.experts else 2
    for index, layer in enumerate(layers):
        assert len(layer.collectives) == (sums + 2 * (index in tabled)) * (compiled.model.ranks > 1)


@pytest.mark.thorough
def test_the_limits_count_every_weight_of_an_8b_model_once():
    gpu, report = GPUS["H100"], compile_model("Llama-3.1-8B", "H100")
    weights = 8_030_261_248 - 128_256 * 4096  # as published, less the embedding
    limits = least_seconds(report.decode, report.variants, gpu)
    assert limits == pytest.approx(
        (2 * weights / gpu.bytes_a_second, weights / gpu.products_a_second), rel=1e-3
    )


def test_every_shape_and_tiling_of_a_format_sums_the_same_inputs_in_one_instruction(compiled):
    """The rows of a `wgmma` may differ, but nothing else."""
    ways = defaultdict(set)
    for variant in products(compiled):
        ways[format_of(variant)] |= {
            (re.sub(r"m64n\d+", "m64", dot), *variant.input_runs) for dot in variant.dots
        }
    for [(instruction, *_)] in ways.values():
        assert instruction.startswith("wgmma" if compiled.gpu.capability == 90 else "mma.sync")


def test_no_operand_is_overwritten_while_the_tensor_cores_read_it(compiled):
    assert [variant for variant in compiled.report.variants if variant.overwritten_operands] == []


def test_every_product_starts_from_zero(compiled):
    """Otherwise a bias would be added first in some tilings, and last in others."""
    assert [variant for variant in compiled.report.variants if variant.dots_onto_loads] == []


def test_kernels_that_sum_across_threads_do_so_in_one_way_for_every_batch(compiled):
    report = compiled.report
    for name in (
        "normalise",
        "adjust",
        "find_floor",
        "conclude",
        "choose",
        "normalise_heads",
        "normalise_parts",
        "prepare",
        "recur",
        "gate",
        "rotate",
        "enter",
        "recall",
        "score",
        "attend_latents",
    ):
        shapes = [tuple(variant.constants.values()) for variant in report.named(name)]
        assert len(shapes) == len(set(shapes)), name
    attending = report.named("attend") + report.named("attend_decoding")
    ways = {
        (each.constants["WIDTH"], each.constants["STEP"], *each.dots, *each.input_runs, *each.warps_across)
        for each in attending
    }
    assert len(ways) == len({width for width, *_ in ways})
    assert all(variant.warps_across == [1] or is_wide(variant) for variant in attending)
