"""Each family and stored format: its logprobs against transformers in float32, and its bits across schedules."""

import random
from itertools import pairwise

import pytest
import torch

from tests.support.driver import Driver
from tests.support.references import assert_agrees
from tests.workers.kernels.harness import affordable
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.protocol.steps import BANDS, LAYER_STEPS
from tf_actor.workers.selftest.checkpoints.families import FAMILIES, write_family
from tf_actor.workers.selftest.checkpoints.formats import FORMATS, write_quantised
from tf_actor.workers.selftest.checkpoints.quantisers import as_fp8
from tf_actor.workers.selftest.choices import noting_choices
from tf_actor.workers.selftest.reference import cache_scales, precision_of


def checkpoints(kernels, folder, name):
    """Ours, and the reference's."""
    source, layers = folder / "source", affordable(kernels, 4, 2)
    if name in FORMATS:
        return FORMATS[name].write(source, folder / "quantised", num_hidden_layers=layers), source
    return write_family(source, name, num_hidden_layers=layers), source


def in_slices(driver, groups):
    """They stop inside attention, after it and after whole layers."""
    end = driver.load.spec.layers * LAYER_STEPS
    for first, stop in pairwise([0, 1, BANDS, *range(2 * LAYER_STEPS, end, LAYER_STEPS), end]):
        drawn = driver.run_steps([], groups, range(first, stop))
    return drawn


@pytest.mark.parametrize("name", [*FAMILIES, *FORMATS])
def test_logprobs_and_bits(kernels, tmp_path, name):
    """The prompt is longer than any window. It then runs again in sliced chunks, beside another."""
    assert_logprobs_and_bits(
        kernels, *checkpoints(kernels, tmp_path, name), FORMATS[name].settings if name in FORMATS else {}
    )


def assert_logprobs_and_bits(kernels, ours, source, settings):
    length, chunk, count = affordable(kernels, (560, 97, 6), (45, 30, 2))
    prompt = random.Random(0).choices(range(300), k=length)
    driver = Driver(kernels, ours, slots=2, **settings)
    with noting_choices(driver.runner, 0) as choices:
        reply = driver.generate(prompt, count)
    assert_agrees(
        source, prompt, reply, precision_of(driver.runner), choices, cache_scales=cache_scales(driver.load)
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
