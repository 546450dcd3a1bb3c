"""Which commit of a hub's model is served, and which of its files are fetched."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import constants, snapshot_download
from safetensors.numpy import save_file

from tests.recipes.machines import write_hollow_model
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.generation_config import read_sampling_defaults
from tf_actor.protocol.families.shards import INDEX, ONLY_SHARD
from tf_actor.protocol.settings import ModelSettings
from tf_actor.recipes.loading import load_recipe
from tf_actor.recipes.pools import pin_pools, plan_pools
from tf_actor.recipes.setup.drafter import fetch_drafter
from tf_actor.recipes.setup.dummy import describe_dummy
from tf_actor.recipes.setup.fetching import describe_model, fetch_checkpoint, fetch_tokenizer

MODEL = "someone/model"


@pytest.fixture
def hub(mock_hub, tmp_path):
    """Its `release` publishes a commit that can be told by its number of layers."""

    def release(layers, branch="main", **config):
        write_hollow_model(mock_hub.folder, 1000 * layers, num_hidden_layers=layers, **config)
        return mock_hub.publish(MODEL, mock_hub.folder, branch)

    mock_hub.folder, mock_hub.release = tmp_path / "published", release
    mock_hub.first = release(1)
    return mock_hub


def cut_network(hub):
    hub.shutdown()
    hub.server_close()


def fetch(model):
    return fetch_checkpoint(MODEL, model.revision, lambda done, total: None)


def start(revision=None):
    model = describe_model(ModelSettings(MODEL, revision))
    assert fetch(model) == model.folder
    return model


def test_sampling_defaults_and_templates_come_with_the_weights_and_no_bar_is_drawn(hub, capfd):
    (hub.folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    for name in "chat_template.jinja", "optimizer.pt", "consolidated.safetensors":
        (hub.folder / name).write_text("text")
    hub.release(1)
    folder = start().folder
    assert read_sampling_defaults(folder) == {"top_k": 1}
    small = {"config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"}
    assert {path.name for path in folder.iterdir()} == {*small, ONLY_SHARD}
    assert capfd.readouterr().err == ""


def test_the_template_for_tools_is_fetched_and_no_other_folder(hub):
    for name in "additional_chat_templates/tool_use.jinja", "checkpoint-500/config.json":
        (hub.folder / name).parent.mkdir()
        (hub.folder / name).write_text("text")
    hub.release(1)
    for get_folder in lambda: fetch_tokenizer(MODEL), lambda: start().folder:
        folder = get_folder()
        assert [path.name for path in folder.glob("*/*")] == ["tool_use.jinja"]
        shutil.rmtree(folder)


def test_the_versioned_tokenizer_that_transformers_prefers_is_fetched(hub):
    (hub.folder / "tokenizer_config.json").write_text('{"fast_tokenizer_files": ["tokenizer.4.0.0.json"]}')
    (hub.folder / "tokenizer.4.0.0.json").write_text("{}")
    hub.release(1)
    assert (start().folder / "tokenizer.4.0.0.json").is_file()


def test_a_branch_or_a_commit_can_be_chosen(hub):
    tagged, newest = hub.release(2, "v2"), hub.release(3)
    for revision, commit, layers in ("v2", tagged, 2), (hub.first, hub.first, 1), (None, newest, 3):
        model = start(revision)
        assert (model.revision, model.spec.layers) == (commit, layers)
        assert (model.folder / ONLY_SHARD).stat().st_size == 1000 * layers
    assert fetch_tokenizer(MODEL, "v2").name == tagged


def test_random_weights_have_the_revisions_shape(hub, tmp_path):
    start()
    hub.release(2, "v2", vocab_size=300)
    assert describe_dummy(ModelSettings(MODEL, "v2", load_format="dummy"), tmp_path).spec.layers == 2


def test_a_revision_that_does_not_apply_is_refused(hub):
    start()
    with pytest.raises(OperatorError, match="has no such branch, tag or commit"):
        start("v9")
    with pytest.raises(OperatorError, match="--revision is for a Hugging Face id"):
        describe_model(ModelSettings(str(hub.folder), "v2"))


def publish_with_tensors(hub, source, shards, indexed):
    """Both map a file to the names of its tensors. `indexed` is what the index says, if there is one."""
    shutil.copy(source / "config.json", hub.folder)
    (hub.folder / ONLY_SHARD).unlink()
    for shard, names in shards.items():
        save_file({name: np.zeros(1) for name in names}, hub.folder / shard)
    if indexed:
        weight_map = {name: shard for shard, names in indexed.items() for name in names}
        (hub.folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    hub.publish(MODEL, hub.folder)


TEXT, TOWER = ["lm_head.weight"], ["model.visual.pos_embed.weight"]
BOTH_SHARDS = {"model-1.safetensors": TEXT, "model-2.safetensors": TOWER}
TEXT_SHARDS = BOTH_SHARDS | {"model-2.safetensors": ["model.norm.weight"]}


@pytest.mark.parametrize(
    ("shards", "indexed", "sees"),
    [
        ({ONLY_SHARD: TEXT + TOWER}, None, True),
        ({ONLY_SHARD: TEXT}, None, False),
        (BOTH_SHARDS, BOTH_SHARDS, True),
        (BOTH_SHARDS, None, True),
        (TEXT_SHARDS, TEXT_SHARDS, False),
        (TEXT_SHARDS, BOTH_SHARDS, False),
        (TEXT_SHARDS, None, False),
    ],
)
def test_the_first_start_knows_as_later_ones_do_whether_the_image_encoder_is_there(
    hub, tiny_native_vision_model, shards, indexed, sees
):
    publish_with_tensors(hub, tiny_native_vision_model, shards, indexed)
    assert [start().spec.vision is not None for _ in range(2)] == [sees, sees]


def test_a_hub_that_withholds_headers_is_taken_to_have_the_image_encoder(hub, tiny_native_vision_model):
    publish_with_tensors(hub, tiny_native_vision_model, {ONLY_SHARD: TEXT + TOWER}, None)
    assert describe_model(ModelSettings(MODEL)).spec.vision
    hub.refusal = 416
    assert describe_model(ModelSettings(MODEL)).spec.vision


def test_main_may_move_before_a_node_has_fetched_anything(hub):
    model = describe_model(ModelSettings(MODEL))
    hub.release(2)
    shutil.rmtree(hub.cache)
    assert fetch(model).name == hub.first
    assert (model.folder / ONLY_SHARD).stat().st_size == 1000


def test_pools_keep_their_commit_however_often_they_start(hub):
    pools = pin_pools(plan_pools(load_recipe("local-split"), {}, {"model": MODEL}))
    hub.release(2)
    assert [describe_model(pool.settings.model).revision for pool in pools] == [hub.first] * 2


def test_a_mirror_need_not_list_trees(hub):
    hub.lists_trees = False
    assert (start().folder / ONLY_SHARD).stat().st_size == 1000


def only_described(hub):
    describe_model(ModelSettings(MODEL))


def cut_inside_a_shard(hub):
    hub.cuts, hub.status_after_cut = {ONLY_SHARD: 500}, 403
    with pytest.raises(OperatorError):
        start()


def cut_before_the_template(hub):
    snapshot_download(MODEL, ignore_patterns="chat_template.jinja")


@pytest.mark.parametrize("interrupt", [only_described, cut_inside_a_shard, cut_before_the_template])
def test_without_a_network_the_last_whole_snapshot_of_the_branch_is_served(hub, interrupt):
    start()
    last_whole = hub.release(2)
    start()
    tagged = hub.release(3, "v3")
    start("v3")
    (hub.folder / "chat_template.jinja").write_text("new")
    unfinished = hub.release(4)
    interrupt(hub)
    cut_network(hub)
    assert (start().revision, start("v3").revision) == (last_whole, tagged)
    with pytest.raises(OperatorError, match=f"Cannot download {MODEL}"):
        start(unfinished)


def test_a_download_of_only_the_needed_files_starts_without_a_network(hub):
    (hub.folder / "tokenizer.model").write_text("text")
    commit = hub.release(1)
    snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    cut_network(hub)
    assert start().revision == commit


def test_an_interrupted_update_goes_on_once_the_hub_is_back(hub, monkeypatch):
    start()
    newer = hub.release(2)
    cut_inside_a_shard(hub)
    hub.refusal = None
    for is_offline, commit in (True, hub.first), (False, newer):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert start().revision == commit


def publish_shards(hub, present, named):
    (hub.folder / ONLY_SHARD).unlink()
    for name in present:
        write_hollow_model(hub.folder, 1000 + len(name), name)
    (hub.folder / INDEX).write_text(json.dumps({"weight_map": {name: name for name in named}}))
    hub.publish(MODEL, hub.folder)


@pytest.mark.parametrize(
    ("present", "named", "fetched"),
    [
        (["model-1.safetensors", "model-old.safetensors"], ["model-1.safetensors"], ["model-1.safetensors"]),
        (["weights.safetensors"], ["weights.safetensors"], ["weights.safetensors"]),
        ([ONLY_SHARD], ["model-deleted.safetensors"], [ONLY_SHARD]),
    ],
)
def test_the_index_decides_which_shards_are_fetched(hub, present, named, fetched):
    publish_shards(hub, present, named)
    start()
    assert [name for name, *_ in hub.shards_sent()] == fetched


@pytest.mark.parametrize(
    ("present", "fault"),
    [
        (["model-1.safetensors"], "lacks model-2.safetensors"),
        (["model-1.safetensors", "model-2.safetensors", ONLY_SHARD], "two sets of weights"),
    ],
)
def test_shards_that_do_not_fit_their_index_are_not_fetched(hub, present, fault):
    publish_shards(hub, present, ["model-1.safetensors", "model-2.safetensors"])
    with pytest.raises(OperatorError, match=fault):
        start()
    assert hub.shards_sent() == []


@pytest.mark.parametrize(
    ("absent", "instead", "named"),
    [
        ("tokenizer.json", "tekken.json", "has only tekken.json"),
        ("tokenizer.json", "tokenizer.model", "has only tokenizer.model"),
        ("tokenizer.json", "README.md", "has no tokenizer.json"),
        (ONLY_SHARD, "pytorch_model.bin", "only in pickles"),
        (ONLY_SHARD, "consolidated.safetensors", "publisher's own format"),
        (ONLY_SHARD, "README.md", r"holds no model\*\.safetensors"),
        ("config.json", "adapter_config.json", "is an adapter"),
        ("config.json", "model-Q4_K_M.gguf", "GGUF"),
        ("README.md", "quantize_config.json", "only in quantize_config.json"),
        ("README.md", "hf_quant_config.json", "ModelOpt's quantisation 'W4A8_AWQ'"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name_before_any_weights_come(hub, absent, instead, named):
    (hub.folder / absent).unlink(missing_ok=True)
    (hub.folder / instead).write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    hub.publish(MODEL, hub.folder)
    for model in MODEL, str(hub.folder):
        with pytest.raises(OperatorError, match=named):
            describe_model(ModelSettings(model))
    assert all(name.endswith("config.json") for name, *_ in hub.sent)


def test_a_drafter_without_a_tokenizer_starts_from_the_cache(hub):
    (hub.folder / "tokenizer.json").unlink()
    hub.publish("someone/drafter", hub.folder)
    folder = fetch_drafter("someone/drafter", None, lambda done, total: None)
    cut_network(hub)
    assert fetch_drafter("someone/drafter", None, lambda done, total: None) == folder
