"""DeepSeek's whole models: their logprobs against references, and their bits across schedules."""

import json
import random

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.driver import Driver
from tests.support.references import assert_within
from tests.workers.conftest import TRITON, cpu_kernels
from tests.workers.kernels.harness import affordable
from tests.workers.test_families import in_slices
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.spec import MAX_SCORED_ROWS
from tf_actor.protocol.messages.generation import Sampling
from tf_actor.protocol.messages.to_worker import Rows
from tf_actor.workers.selftest.checkpoints.deepseek import SHORT_V4, SHORT_V41, V4, V41, write_deepseek
from tf_actor.workers.selftest.lockstep import run_in_lockstep
from tf_actor.workers.selftest.reference import UNROUNDED_BOUND, read_recorded, without_rounding
from tf_actor.workers.selftest.scripts import FULL, SHORT, Scale, load_for, start_runner

RECORDED = read_recorded()

needs_float32 = pytest.mark.parametrize("configurations", ["cpu"], indirect=True)


def prompt_of(seed, length):
    return random.Random(seed).choices(range(297), k=length)


def logprobs(driver, seed, count):
    driver.open(0, prompt_of(seed, count + 1), Sampling(score_prompt=True))
    scored = []
    for start in range(0, count, MAX_SCORED_ROWS):
        rows = min(MAX_SCORED_ROWS, count - start)
        scored += driver.run_for_all([Rows(0, start, rows, False, rows)])[0]
    return torch.tensor([each.logprob for each in scored])


def differences(driver, seed, recorded):
    return (logprobs(driver, seed, len(recorded)) - torch.tensor(recorded)).abs()


@needs_float32
def test_v4_agrees_with_transformers(kernels, tmp_path):
    """Its indexers keep 6 of 100 entries."""
    folder, prompt = write_deepseek(tmp_path, V4), prompt_of(0, 400)
    reply = Driver(kernels, folder, slots=1).generate(prompt, 8)
    assert_within(folder, prompt, reply, UNROUNDED_BOUND)


@needs_float32
@pytest.mark.parametrize("format", RECORDED["unrounded"])
def test_v41_agrees_with_its_reference_when_neither_rounds(kernels, tmp_path, format):
    driver = Driver(kernels, write_deepseek(tmp_path, V41, format), slots=1, max_rows=64)
    with without_rounding(kernels):
        assert differences(driver, 0, RECORDED["unrounded"][format]).max() < UNROUNDED_BOUND


@needs_float32
def test_v41_rounds_as_its_reference_does(kernels, tmp_path):
    """A value on the edge of an FP4 step may fall either way, and the rest of that prompt then differs."""
    driver = Driver(kernels, write_deepseek(tmp_path, V41, "native"), slots=1, max_rows=64)

    def share_that_agrees():
        found = torch.cat([differences(driver, *each) for each in enumerate(RECORDED["rounded"])])
        share = (found < 1e-3).float().mean()
        print(f"{share:.1%} of the logprobs agree")
        return share

    assert share_that_agrees() > 0.5
    with without_rounding(kernels):
        assert share_that_agrees() < 0.05


@pytest.mark.parametrize("configurations", [TRITON], indirect=True)
@pytest.mark.parametrize(
    ("config", "format"), [(SHORT_V4, "native"), (SHORT_V41, "exl3")], ids=["v4", "v4.1"]
)
@pytest.mark.thorough
def test_triton_agrees_with_the_cpu(kernels, tmp_path, config, format):
    """Kernel by kernel, since at 16 bits a close choice of experts or entries may fall the other way."""
    some_unscored = Scale(MAX_SCORED_ROWS + 3, (MAX_SCORED_ROWS + 2,), (1,), ())
    scale = affordable(kernels, FULL, some_unscored if config is SHORT_V4 else SHORT)
    device = start_runner(kernels, load_for(write_deepseek(tmp_path, config, format), scale))
    agreement = run_in_lockstep(device, cpu_kernels(2), scale)
    assert agreement.problem is None and len(agreement.errors) > 10


@pytest.mark.parametrize(
    ("whole", "short", "format"),
    [(V4, SHORT_V4, "native"), (V41, SHORT_V41, "exl3"), (V41, SHORT_V41, "native")],
    ids=["v4", "v4.1 in exl3", "v4.1"],
)
@pytest.mark.parametrize(
    "configurations", ["cpu", pytest.param(TRITON, marks=pytest.mark.thorough)], indirect=True
)
@pytest.mark.cases_without_gpu(1)
def test_slices_neighbours_wrong_drafts_and_replay_change_no_bit(kernels, tmp_path, whole, short, format):
    """Chunks end inside groups, and the reply completes one of 128 tokens."""
    folder = write_deepseek(tmp_path, affordable(kernels, whole, short), format)
    length, chunk, count = affordable(kernels, (251, 37, 12), (7, 5, 3))
    prompt, driver = (
        prompt_of(1, length),
        Driver(kernels, folder, slots=2, max_rows=affordable(kernels, 256, 16)),
    )
    reply = driver.generate(prompt, count)
    tokens = tuple(each.token for each in reply)

    driver.open(1, prompt)
    driver.open(0, prompt[::-1])
    for start in range(0, length, chunk):
        rows = min(chunk, length - start)
        slots = affordable(kernels, (0, 1), (1,))
        drawn = in_slices(driver, [Rows(slot, start, rows, start + rows == length) for slot in slots])
    wrong = tuple(token ^ 1 for token in tokens[1:])
    rejected = driver.run_for_all([Rows.of_round(1, length, wrong)])[1]
    accepted = driver.run_for_all([Rows.of_round(1, length + 1, tokens[2:-1])])[1]
    assert [drawn[1], *rejected, *accepted] == reply
    assert driver.generate(prompt, 1, generated=tokens[:-1]) == reply[-1:]


@needs_float32
def test_a_parked_chunk_keeps_what_one_layer_hands_to_later_ones(kernels, tmp_path):
    """Another request overwrites every buffer between its slices."""
    prompt, driver = prompt_of(2, 90), Driver(kernels, write_deepseek(tmp_path, V41), slots=2, max_rows=128)
    [alone] = driver.generate(prompt, 1)
    driver.open(0, prompt)
    for layer in range(driver.load.spec.layers):
        driver.generate(prompt_of(layer + 3, 90), 2, slot=1)
        drawn = driver.run([Rows(0, 0, 90, True)], layer, layer + 1)
    assert drawn[0] == alone


def changing(name, change, shard=1):
    def damage(folder):
        path = folder / f"model-0000{shard}-of-00002.safetensors"
        tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
        tensors[name] = change(tensors[name])
        save_file({key: tensor.contiguous() for key, tensor in tensors.items() if tensor is not None}, path)

    return damage


def configuring(**changes):
    def damage(folder):
        config = json.loads((folder / "config.json").read_text())
        config["text_config"] |= changes
        (folder / "config.json").write_text(json.dumps(config))

    return damage


DAMAGES = {
    "head does not use EXL3's mul1 codebook": changing("head.mul1", lambda _: None),
    "wkv does not use EXL3's mul1 codebook": changing("layers.0.attn.wkv.mul1", lambda value: value + 2),
    "wq_a does not use EXL3's mul1 codebook": changing(
        "layers.0.attn.wq_a.mul1", lambda value: value.repeat(2)
    ),
    "has 1.5 bits a weight": changing("head.trellis", lambda tiles: tiles[..., :24]),
    "head.suh is stored as torch.float32": changing("head.suh", torch.Tensor.float),
    "has no tensor layers.1.attn.indexer.k_norm.weight": changing(
        "layers.1.attn.indexer.k_norm.weight", lambda _: None
    ),
    "is U8 .* but must be F8_E8M0": changing(
        "layers.1.engram.embed.scale", lambda scale: scale.view(torch.uint8), 2
    ),
    "not the tokenizer that the tables were trained with": configuring(engram_compressed_vocab_size=250),
    "hashes cover 1524 rows, but config.json gives its table 1525": configuring(engram_num_embeddings=[1525]),
    "follows none of kv_source_layer_ids": configuring(compress_ratios=[2, 1, 2]),
    "must be in index_source_layer_ids": configuring(index_source_layer_ids=[0, 2]),
    "must be the last of kv_source_layer_ids": configuring(candidate_source_layer_id=0),
    "scoring_func": configuring(scoring_func="sigmoid"),
    "hc_mult": configuring(hc_mult=2),
}


@needs_float32
@pytest.mark.parametrize("message", DAMAGES)
def test_what_is_not_as_assumed_is_refused(kernels, tmp_path, message):
    DAMAGES[message](write_deepseek(tmp_path, SHORT_V41, "exl3"))
    with pytest.raises(OperatorError, match=message):
        Driver(kernels, tmp_path, slots=1, max_rows=16)


@needs_float32
def test_a_shard_larger_than_the_memory_loads(kernels, tmp_path):
    """The file is sparse."""
    size = 4 * psutil.virtual_memory().total
    header = json.dumps({"table": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with (write_deepseek(tmp_path, SHORT_V41) / "model-large.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    assert len(Driver(kernels, tmp_path, slots=1, max_rows=16).generate([5, 6], 2)) == 2
