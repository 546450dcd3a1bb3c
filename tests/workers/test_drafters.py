"""Learned drafters guess as their references do and with the target's noise, and change no bit of a reply."""

import random
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.workers.conftest import cpu_kernels
from tests.workers.kernels.harness import affordable
from tf_actor.protocol.families.drafters import drafter_footprint
from tf_actor.protocol.families.drafting import TRAIL_ROWS
from tf_actor.protocol.families.registry import describe
from tf_actor.protocol.messages.generation import Sampling
from tf_actor.protocol.messages.to_worker import Round, Rows, Slice
from tf_actor.protocol.settings import Settings
from tf_actor.workers.batches import BatchBuffers
from tf_actor.workers.drafters.base import Drafter
from tf_actor.workers.drafters.guessing import Guessing
from tf_actor.workers.models import heads
from tf_actor.workers.selftest.checkpoints import deepseek, drafters
from tf_actor.workers.selftest.checkpoints.formats import FORMATS, write_quantised
from tf_actor.workers.selftest.checkpoints.tiny import write_tiny_llama
from tf_actor.workers.selftest.drafts import (
    DRAFTER_CASES,
    PROMPT,
    Stream,
    check_drafts,
    drafted_and_plain,
    forced_logits,
    load_with_drafter,
    run_round,
    unrounded,
)
from tf_actor.workers.selftest.messages import Setup
from tf_actor.workers.selftest.rig import Rig
from tf_actor.workers.selftest.scripts import SHORT, start_runner

HEADS = [name for name in DRAFTER_CASES if "model" not in name]
FEW = dict.fromkeys(range(40, 46), 6.0)


def rig_for(kernels, folder):
    rig = Rig(Setup("", "cpu" if kernels is cpu_kernels(2) else "cuda", str(folder)))
    rig.cpu, rig.kernels, rig.scale = cpu_kernels(2), kernels, affordable(kernels, rig.scale, SHORT)
    return rig


def with_weights_changed(folder, change):
    path = folder / "model.safetensors"
    save_file({name: change(name, each) for name, each in load_file(path).items()}, path)
    return folder


@pytest.fixture
def guesses(monkeypatch):
    """This collects the drafts of every round."""
    found, fill_in = [], Guessing.fill_in

    def noting(self, task):
        task = fill_in(self, task)
        found.append({rows.slot: rows.draft for rows in task.groups})
        return task

    monkeypatch.setattr(Guessing, "fill_in", noting)
    return found


@pytest.mark.thorough
@pytest.mark.timeout(600)
@pytest.mark.cases_without_gpu(2)
@pytest.mark.parametrize("name", DRAFTER_CASES)
def test_each_kind_matches_its_reference_and_changes_no_bit(kernels, tmp_path, name):
    outcome = check_drafts(rig_for(kernels, tmp_path), name)
    assert (outcome.status, outcome.detail) == ("passed", "")


@pytest.mark.parametrize("name", ["qwen3_5's mtp", "dspark", "deepseek_v41's dspark"])
def test_a_head_that_reads_the_wrong_positions_fails(tmp_path, monkeypatch, name):
    rig, recall = rig_for(cpu_kernels(2), tmp_path), heads.Trail.recall
    assert check_drafts(rig, name).status == "passed"

    def shifted_recall(self, batch, out):
        recall(self, batch, out)
        self._kernels.call(lambda: out.copy_(out.roll(1, 0)))

    monkeypatch.setattr(heads.Trail, "recall", shifted_recall)
    assert "from the reference's" in check_drafts(rig, name).detail


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(temperature=0),
        Sampling(temperature=1.5, seed=4, top_k=40, top_p=0.9),
        Sampling(seed=5, frequency_penalty=0.7, repetition_penalty=1.3, logit_bias=FEW),
    ],
    ids=["greedy", "hot", "penalties"],
)
@pytest.mark.cases_without_gpu(1)
def test_a_copy_of_the_model_is_always_right(kernels, tmp_path, sampling):
    folder = write_tiny_llama(tmp_path, num_hidden_layers=1)
    runner = start_runner(kernels, unrounded(load_with_drafter(folder, folder)))
    streams = [Stream(runner, slot, PROMPT[slot : affordable(kernels, 20, 3)], sampling) for slot in (0, 1)]
    lengths = affordable(kernels, [(3, 1), (0, 15), (15, 2), (1, 1), (4, 4)], [(2, 1)])
    for counts in lengths:
        run_round(runner, dict(zip(streams, counts, strict=True)))
    assert [len(each.reply) for each in streams] == [
        1 + len(lengths) + sum(counts) for counts in zip(*lengths, strict=True)
    ]


@pytest.mark.parametrize("rows", [290, 330])
def test_a_draft_model_may_pad_its_vocabulary_otherwise(tmp_path, guesses, rows):
    def resize(name, weight):
        is_by_token = "embed" in name or "lm_head" in name
        return torch.cat([weight, 9 * weight])[:rows].clone() if is_by_token else weight

    model, drafter = write_tiny_llama(tmp_path / "model"), write_tiny_llama(tmp_path / "drafter")
    config = drafter / "config.json"
    config.write_text(config.read_text().replace('"vocab_size": 300', f'"vocab_size": {rows}'))
    runner = start_runner(cpu_kernels(2), load_with_drafter(model, with_weights_changed(drafter, resize)))
    drafted, plain, rounds_saved = drafted_and_plain(runner, PROMPT, 40)
    assert drafted == plain and rounds_saved > 15
    assert max(token for each in guesses for draft in each.values() for token in draft) < 300


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30], ids=["nan", "infinite", "huge"])
@pytest.mark.parametrize("name", ["a recurrent draft model", "qwen3_5_moe's mtp", "dspark"])
@pytest.mark.cases_without_gpu(1)
def test_a_drafter_that_computes_garbage_changes_no_bit(kernels, tmp_path, guesses, name, value):
    def spoil(name, weight):
        is_spoilt = "norm" in name and (drafter or name.startswith("mtp."))
        return torch.full_like(weight, value) if is_spoilt else weight

    model, drafter = DRAFTER_CASES[name].write(tmp_path)
    with_weights_changed(drafter or model, spoil)
    runner = start_runner(kernels, load_with_drafter(model, drafter))
    prompt, length = affordable(kernels, (PROMPT, 30), (PROMPT[:3], 3))
    drafted, plain, _ = drafted_and_plain(runner, prompt, length)
    tokens = [token for each in guesses for draft in each.values() for token in draft]
    assert drafted == plain and tokens and all(0 <= token < 300 for token in tokens)


@pytest.mark.parametrize("name", ["qwen3_5's mtp", "dflash", "deepseek_v4's dspark"])
def test_a_head_guesses_the_same_however_its_prompt_was_cut(tmp_path, monkeypatch, name):
    """The prompt is longer than the trail, and is run whole, and in chunks that stop after each layer."""
    load = load_with_drafter(*DRAFTER_CASES[name].write(tmp_path), context=512, rows=512)
    runner = start_runner(cpu_kernels(2), load)
    prompt, run = random.Random(1).choices(range(297), k=TRAIL_ROWS + 130), runner.run

    def in_slices(task):
        if isinstance(task, Round):
            return run(task)
        for rows in Rows(1, 0, 352, False), Rows(1, 352, len(prompt) - 352, True):
            for layer in range(load.spec.layers):
                result = run(Slice(0, layer, layer + 1, [rows], task.new_pages))
        return result

    def keeping(self, logits, batch):
        runner.kernels.call(lambda: found.append(logits.clone()))
        draw(self, logits, batch)

    found, draw = [], Drafter._draw
    monkeypatch.setattr(Drafter, "_draw", keeping)
    for slot, way in enumerate((run, in_slices)):
        monkeypatch.setattr(runner, "run", way)
        stream = Stream(runner, slot, prompt, Sampling(temperature=0))
        for count in 0, 0, 4, 4:
            run_round(runner, {stream: count})
    whole, sliced = torch.cat(found).split(8)
    assert torch.equal(whole, sliced)


@pytest.mark.parametrize("name", HEADS)
def test_the_plan_counts_a_heads_weights(tmp_path, name):
    model, drafter = DRAFTER_CASES[name].write(tmp_path)
    stored = {
        name: each
        for path in (drafter or model).glob("*.safetensors")
        for name, each in load_file(path).items()
    }
    values = sum(each.numel() for name, each in stored.items() if drafter or name.startswith("mtp."))
    plan = unrounded(load_with_drafter(model, drafter)).drafter
    assert drafter_footprint(plan, Settings(), 0).weights == pytest.approx(2 * values, rel=0.1)


def logits_with(folder, write_model, config):
    drafter = drafters.write_block_drafter(folder / "drafter", config)
    load = load_with_drafter(write_model(folder / "model"), drafter)
    return forced_logits(start_runner(cpu_kernels(2), unrounded(load)))


def test_the_authors_drafter_for_gemma_takes_its_scaled_embedding(tmp_path):
    def logits(name, **config):
        model = partial(drafters.write_steady, family="gemma4")
        return logits_with(tmp_path / name, model, without_own_keys | config)

    without_own_keys = {key: value for key, value in drafters.DFLASH.items() if key != "dflash_config"}
    own_keys = drafters.DFLASH["dflash_config"]
    authors = logits("authors", dflash_config=own_keys)
    as_speculators = {"transformer_layer_config": own_keys}
    assert torch.equal(authors, logits("scaled", **as_speculators, input_embedding_scale=96**0.5))
    assert not torch.allclose(authors, logits("unscaled", **as_speculators), atol=0.1)


def test_the_window_of_a_layer_that_sees_whole_blocks_lies_before_the_block(tmp_path):
    """The drafter reads as many positions as the prompt has."""

    def logits(window):
        config = drafters.DFLASH | {"is_causal": False, "sliding_window": window}
        return logits_with(tmp_path / str(window), partial(drafters.write_steady, family="llama3"), config)

    whole = logits(1000)
    assert torch.equal(logits(len(PROMPT)), whole) and not torch.equal(logits(len(PROMPT) - 1), whole)


@pytest.mark.parametrize("is_quantised", [False, True], ids=["left plain, as NVIDIA does", "quantised too"])
def test_a_head_in_a_quantised_checkpoint_guesses_as_its_plain_values_do(tmp_path, is_quantised):
    sample, source = FORMATS["nvfp4 and fp8 around a recurrence"], tmp_path / "plain"
    drafters.write_with_mtp(source, sample.family, **sample.shape, num_hidden_layers=2)
    config = sample.config | {"ignore": [] if is_quantised else ["mtp*"]}

    def quantise(name, tensor):
        return sample.quantise(name, tensor) if is_quantised or not name.startswith("mtp.") else None

    quantised, plain = (
        forced_logits(start_runner(cpu_kernels(2), load_with_drafter(folder, None)))
        for folder in (write_quantised(source, tmp_path / "packed", config, quantise), source)
    )
    assert torch.allclose(quantised, plain, atol=0.02)


@pytest.mark.parametrize("format", ["native", "exl3"])
def test_deepseeks_quantised_draft_layers_are_used_and_change_no_bit(tmp_path, format):
    folder = deepseek.write_deepseek(tmp_path, deepseek.V41_WITH_DSPARK, format)
    runner = start_runner(cpu_kernels(2), load_with_drafter(folder, None))
    drafted, plain, rounds_saved = drafted_and_plain(runner, PROMPT, 30)
    assert not runner.drafter_problem and drafted == plain and rounds_saved > 8


@pytest.mark.parametrize("name", ["qwen3_5's mtp", "dflash"])
def test_a_gpus_warm_up_stays_inside_a_short_context(tmp_path, monkeypatch, name):
    kernels, ends, upload = cpu_kernels(2), [], BatchBuffers._upload
    runner = start_runner(kernels, load_with_drafter(*DRAFTER_CASES[name].write(tmp_path), context=4))
    drafter = runner._guessing._drafter

    def noting(self, groups, *others):
        ends.extend(rows.start + rows.count for rows in groups if self is drafter._in_slots)
        return upload(self, groups, *others)

    monkeypatch.setattr(BatchBuffers, "_upload", noting)
    monkeypatch.setattr(type(kernels), "warm_up_chunks", lambda self, most: [1, most])
    drafter.warm_up()
    assert max(ends) == 4


@pytest.mark.parametrize("value", [None, -1, "many"])
def test_a_fault_in_deepseeks_draft_keys_leaves_only_its_head_unused(value):
    sound, faulty = (
        describe(deepseek.V4_WITH_DSPARK | keys) for keys in ({}, {"dspark_target_layer_ids": value})
    )
    assert sound.head_spec() and not faulty.head_spec() and faulty.layers == sound.layers
