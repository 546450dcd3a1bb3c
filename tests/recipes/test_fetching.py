from huggingface_hub import constants

from tests.support.pictures import REAL_VISION_MODEL
from tf_actor.protocol.settings import ModelSettings
from tf_actor.recipes import fetching


def test_progress_is_reported_only_for_real_downloads(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(fetching, "_EVERYTHING", ["tokenizer.json"])  # spares the weights
    first, second = [], []

    model = fetching.describe_model(ModelSettings(REAL_VISION_MODEL))
    folder = fetching.fetch_checkpoint(
        REAL_VISION_MODEL, model.revision, lambda *progress: first.append(progress)
    )
    again = fetching.fetch_checkpoint(
        REAL_VISION_MODEL, model.revision, lambda *progress: second.append(progress)
    )

    size = (model.folder / "tokenizer.json").stat().st_size
    assert first[-1] == (size, size)
    assert (folder, again, second) == (model.folder, model.folder, [])
    assert "Fetching" not in capfd.readouterr().err
