import json
import os
import shutil

import pytest

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.system import originals
from tf_actor.protocol.system.originals import ChangedError, check_untouched, of_preparers, of_workers

WEIGHTS = bytes(range(256)) * 4096


@pytest.fixture(params=["checksummed", "sampled"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "sampled":
        monkeypatch.setattr(originals, "MAX_CHECKSUMMED_BYTES", 1000)
    (tmp_path / "a.safetensors").write_bytes(WEIGHTS)
    os.utime(tmp_path / "a.safetensors", (1, 1))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": "a.safetensors"}}))
    (tmp_path / "tokenizer.json").write_text("{}")
    return tmp_path


def change_a_byte_between_samples(path):
    with path.open("r+b") as file:
        file.seek(5000)
        file.write(b"x")


@pytest.mark.parametrize(
    ("name", "change", "expected"),
    [
        ("a.safetensors", change_a_byte_between_samples, "has changed"),
        ("a.safetensors", os.remove, "has been removed"),
        ("preprocessor_config.json", lambda path: path.touch(), "has been added"),
        ("tokenizer.json", lambda path: path.write_text("{ }"), "has changed"),
    ],
)
def test_a_change_is_named(folder, name, change, expected):
    first = of_workers(folder, None)
    change(folder / name)
    with pytest.raises(ChangedError, match=f"{name} {expected}"):
        first.check()


def test_a_faithful_copy_and_other_files_are_no_change(folder):
    first = of_workers(folder, None)
    shutil.copy2(folder / "a.safetensors", folder / "copy").replace(folder / "a.safetensors")
    (folder / "tokenizer.json").write_text("{}")
    for name in ("README.md", "model-00002-of-00002.safetensors", "chat_template.jinja"):
        (folder / name).touch()
    (folder / "video_preprocessor_config.json").touch()  # A recovery would not fetch it again.
    first.check()
    (folder / "backup").hardlink_to(folder / "a.safetensors")
    check_untouched(first.stamps)
    change_a_byte_between_samples(folder / "a.safetensors")
    with pytest.raises(OperatorError, match="changed while it was being loaded"):
        check_untouched(first.stamps)


def test_only_the_files_that_a_preparer_reads_count_for_it(tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    first = of_preparers(str(tmp_path))
    for name in ("eval_config.json", "tokens_seen.json"):
        (tmp_path / name).touch()
    first.check()
    (tmp_path / "additional_chat_templates/tool_use.jinja").touch()
    with pytest.raises(ChangedError, match=r"tool_use\.jinja has been added"):
        first.check()


async def test_files_that_left_the_hubs_cache_are_fetched_again(folder):
    blob = (folder / "a.safetensors").rename(folder / ("0f" * 32))
    (folder / "a.safetensors").symlink_to(blob)
    first, fetches = of_workers(folder, None), []

    async def fetch():
        fetches.append(blob.write_bytes(WEIGHTS))

    await first.recover(fetch)
    assert fetches == []
    blob.unlink()
    await first.recover(fetch)
    assert len(fetches) == 1


def test_an_upgraded_library_is_a_change(tmp_path, monkeypatch):
    first = of_workers(tmp_path, None)
    (tmp_path / "numba-99.dist-info").mkdir()
    (tmp_path / "numba-99.dist-info/METADATA").write_text("Name: numba\nVersion: 99\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ChangedError, match="The installed numba has changed"):
        first.check()
