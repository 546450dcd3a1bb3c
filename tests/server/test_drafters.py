"""Learned drafters on the real server: they are used, they change no bit, and one that does not fit is refused."""

import json
import shutil
from pathlib import Path

import pytest

from tests.recipes.machines import write_hollow_model
from tests.server.test_cache_tiers import restart_workers
from tests.support.checkpoints import real_checkpoint
from tests.support.server import planted, run_command, run_exact, running_server, seeded_reply, short_folder
from tf_actor.workers.selftest.checkpoints import drafters
from tf_actor.workers.selftest.checkpoints.families import write_family
from tf_actor.workers.selftest.checkpoints.tiny import TINY_LLAMA, write_tiny_llama, write_tokenizer
from tf_actor.workers.selftest.drafts import DRAFTER_CASES

EAGER = planted(Path(__file__).with_name("eager_drafts"))
IN_CI = "deepseek_v41's dspark", "qwen3_5's mtp", "a recurrent draft model"
SIZES = "--max-model-len", 4096, "--parallel", 4
SCHEMA = {"type": "array", "items": {"enum": ["ebb", "flood"]}, "minItems": 12, "maxItems": 12}
FORMAT = {"type": "json_schema", "json_schema": {"name": "tides", "schema": SCHEMA}}
# At this temperature the noise decides, so that a random drafter is often right.
HOT = {"temperature": 2, "top_p": 1, "ignore_eos": False, "logit_bias": {"2": -100}}
BODIES = [
    HOT,
    HOT | {"presence_penalty": 1, "repetition_penalty": 1.2, "prompt": [*range(50, 290)] * 2},
    HOT | {"response_format": FORMAT, "logit_bias": {}},
    {"temperature": 0},
]


def replies(server):
    calls = [server.send(**seeded_reply(60, **body)) for body in BODIES]
    return [call.tokens() for call in calls]


def learned(server):
    return server.stats()["drafters"]["learned"]


def case(folder, name):
    model, drafter = DRAFTER_CASES[name].write(folder)
    if drafter:
        write_tokenizer(drafter, TINY_LLAMA["vocab_size"])
    return model, *(("--draft-model", drafter) if drafter else ())


def test_a_head_drafts_by_default_through_cache_hits_and_a_crash(tmp_path):
    [model], long = case(tmp_path, "qwen3_5's mtp"), seeded_reply(300, prompt=[*range(50, 250)], **HOT)
    with running_server(model, *SIZES, "--draft-model", "none") as plain:
        expected, whole = replies(plain), plain.send(**long).tokens()
        assert "learned" not in plain.stats()["drafters"]
    with running_server(model, *SIZES, environment=EAGER) as server:
        assert replies(server) == expected and server.send(**long).tokens() == whole
        call = server.send(**long)
        assert server.wait_for_request(lambda request: request["generated_tokens"] > 20)["cached_tokens"]
        restart_workers(server)
        before = learned(server)["accepted_tokens"]
        assert call.tokens() == whole and server.stats()["missed_gaps"]["restart"] == 1
        assert before < learned(server)["accepted_tokens"] < learned(server)["drafted_tokens"]
        assert "Drafting with the model's own draft layers" in server.log


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in IN_CI else pytest.mark.too_slow_for_ci)
        for name in DRAFTER_CASES
    ],
)
def test_two_ranks_that_draft_give_the_bits_of_one_that_does_not(tmp_path, name):
    (model, *flags), recording = case(tmp_path, name), tmp_path / "recording.json"
    with running_server(model, *SIZES, "--no-speculate") as plain:
        expected = replies(plain)
        run_exact(plain, "--record", recording)
    with running_server(model, *SIZES, *flags, "--tp", 2, "--max-gap-ms", 1000, environment=EAGER) as pair:
        assert replies(pair) == expected
        run_exact(pair, "--compare", recording)
        assert 0 < learned(pair)["accepted_tokens"] < learned(pair)["drafted_tokens"]


@pytest.mark.thorough
def test_a_smaller_real_model_guesses_fresh_prose():
    larger = real_checkpoint("HuggingFaceTB/SmolLM2-360M-Instruct")
    bodies = [
        seeded_reply(60, prompt="Once upon a time, a lighthouse", temperature=each) for each in (0, 0.7)
    ]
    with running_server(larger, *SIZES, "--no-speculate") as plain:
        expected = [plain.send(**body).tokens() for body in bodies]
    flags = "--draft-model", real_checkpoint(), "--max-gap-ms", 1000
    with running_server(larger, *SIZES, *flags, environment=EAGER) as server:
        assert [server.send(**body).tokens() for body in bodies] == expected
        assert learned(server)["accepted_tokens"] > 40


def test_a_checkpoint_that_lacks_its_draft_layers_is_served_without(tmp_path):
    with running_server(write_family(tmp_path, "qwen3_5", mtp_num_hidden_layers=1), *SIZES) as server:
        assert len(server.send(**seeded_reply(5)).tokens()) == 5
        assert "Drafting only with n-grams" in server.log and "learned" not in server.stats()["drafters"]


def with_two_tokens_swapped(folder):
    path = write_tiny_llama(folder) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    tokenizer["model"]["vocab"] |= {"word270": 271, "word271": 270}
    path.write_text(json.dumps(tokenizer))


def block_drafter(**changes):
    return lambda folder: drafters.write_block_drafter(folder, drafters.DFLASH | changes)


def with_another_models_weights(folder):
    drafters.write_block_drafter(folder, drafters.DFLASH)
    shutil.copy(write_tiny_llama(folder / "other") / "model.safetensors", folder)


@pytest.mark.parametrize(
    ("write", "named"),
    [
        (with_two_tokens_swapped, "token 270 is 'word271' there and 'word270' here"),
        (block_drafter(hidden_size=64), "its hidden_size is 64, and the model's is 96"),
        (block_drafter(num_target_layers=36), "its num_target_layers is 36, and the model's is 4"),
        (block_drafter(architectures=["DFlash2DraftModel"]), "DFlash2"),
        (
            lambda folder: write_hollow_model(folder, architectures=["LlamaForCausalLMEagle3"]),
            "EAGLE drafters",
        ),
        (with_another_models_weights, "Cannot load --draft-model"),
        (lambda folder: folder.mkdir(), "config.json"),
    ],
    ids=["tokenizer", "width", "depth", "kind", "eagle", "weights", "empty"],
)
def test_a_drafter_that_does_not_fit_is_refused_by_name(tiny_model, tmp_path, write, named):
    write(tmp_path / "drafter")
    flags = "--model", tiny_model, "--draft-model", tmp_path / "drafter", "--port", 0, "--device", "cpu"
    with short_folder() as runtime_dir:
        result = run_command(runtime_dir, "up", *flags)
    assert result.returncode == 1 and named in result.stderr and "Traceback" not in result.stderr
