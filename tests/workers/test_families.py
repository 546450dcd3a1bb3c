"""Each family and stored format: its logprobs against transformers in float32, and its bits across schedules."""

import random

import pytest
import torch

from tests.workers.kernels.harness import affordable
from tests.workers.test_models import TINY_TOLERANCES, largest_difference, reference_model
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.to_worker import Rows
from tf_actor.workers.selftest.checkpoints.families import (
    FAMILIES,
    as_fp8,
    as_mxfp4,
    write_family,
    write_quantised,
)
from tf_actor.workers.selftest.driver import Driver

_CHANNELS = {"g": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}}
FORMATS = {
    "fp8 by tensor": ("mistral", {"quant_method": "fp8"}, as_fp8("weight_scale", (None, None))),
    "fp8 by channel": (
        "llama3",
        {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": _CHANNELS},
        as_fp8("weight_scale", (1, None)),
    ),
    "fp8 by block": (
        "qwen3_moe",
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [64, 64]},
        as_fp8("weight_scale_inv", (64, 64)),
    ),
    "mxfp4": ("gpt_oss", {"quant_method": "mxfp4"}, as_mxfp4),
}


def checkpoints(kernels, folder, name):
    """Ours, and the reference's."""
    family, config, quantise = FORMATS.get(name, (name, None, None))
    source = write_family(folder / "source", family, num_hidden_layers=affordable(kernels, 4, 2))
    return write_quantised(source, folder / "quantised", config, quantise) if config else source, source


def in_slices(driver, groups):
    for layer in range(driver.load.spec.layers):
        drawn = driver.run(groups, layer, layer + 1)
    return drawn


@pytest.mark.parametrize("name", [*FAMILIES, *FORMATS])
def test_logprobs_and_bits(kernels, tmp_path, name):
    """The prompt is longer than any window. It then runs again in sliced chunks, beside another."""
    ours, source = checkpoints(kernels, tmp_path, name)
    length, chunk, count = affordable(kernels, (560, 97, 6), (45, 30, 2))
    prompt, driver = random.Random(0).choices(range(300), k=length), Driver(kernels, ours, slots=2)
    reply = driver.generate(prompt, count)
    assert (
        largest_difference(reference_model(source), prompt, reply) < TINY_TOLERANCES[kernels.activation_dtype]
    )

    driver.open(1, prompt)
    driver.open(0, prompt[::-1])
    for start in range(0, length, chunk):
        rows = min(chunk, length - start)
        drawn = in_slices(
            driver,
            [Rows(slot, start, rows, start + rows == length) for slot in affordable(kernels, (0, 1), (1,))],
        )
    draft = tuple(sampled.token for sampled in reply[1:-1])
    assert [drawn[1], *driver.run_for_all([Rows.of_round(1, length, draft)])[1]] == reply


@pytest.mark.cases_without_gpu(0)
def test_fp8_that_the_config_does_not_declare_is_refused(kernels, tmp_path):
    folder = write_quantised(
        write_family(tmp_path / "a", "qwen3"), tmp_path / "b", None, as_fp8("weight_scale", (1, None))
    )
    with pytest.raises(OperatorError, match=str(torch.float8_e4m3fn)):
        Driver(kernels, folder)
