"""The folder that stands in for a checkpoint."""

import pytest
from tokenizers import Tokenizer

from tests.recipes.machines import write_hollow_model
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.registry import read_model_spec
from tf_actor.protocol.settings import ModelSettings
from tf_actor.recipes.loading import load_recipe
from tf_actor.recipes.setup.dummy import describe_dummy

RECIPES = "spark2", "pro6000x2", "llama70b-split"


@pytest.mark.parametrize(
    "name", ["meta-llama/Llama-3.1-8B", *(load_recipe(recipe).values["model"] for recipe in RECIPES)]
)
def test_a_published_shape_needs_no_hub_and_spells_every_token(mock_hub, tmp_path, name):
    model = describe_dummy(ModelSettings(name), tmp_path)
    tokenizer = Tokenizer.from_file(str(model.folder / "tokenizer.json"))
    assert mock_hub.paths == [] and read_model_spec(model.folder) == model.spec
    assert tokenizer.get_vocab_size() == model.spec.vocab_size
    assert tokenizer.decode(tokenizer.encode("Héllo, 世界").ids) == "Héllo, 世界"


def test_a_models_own_tokenizer_is_kept_and_its_weights_are_not(tiny_model, tmp_path):
    files = describe_dummy(ModelSettings(str(tiny_model)), tmp_path).stand_in
    assert files["tokenizer.json"] == (tiny_model / "tokenizer.json").read_bytes()
    assert not any("safetensors" in name for name in files)


def test_a_vocabulary_too_small_for_bytes_is_refused(tmp_path):
    (write_hollow_model(tmp_path / "model") / "tokenizer.json").unlink()
    with pytest.raises(OperatorError, match="its 9 tokens are too few"):
        describe_dummy(ModelSettings(str(tmp_path / "model")), tmp_path)
