import os
import shutil
from types import SimpleNamespace

import pytest

from tests.support.server import short_folder
from tf_actor.protocol.system import folders
from tf_actor.protocol.system.link import Hub
from tf_actor.recipes.setup.runtime import is_served


@pytest.fixture
def usual(monkeypatch):
    with short_folder() as base, short_folder() as spare_base:
        monkeypatch.setattr(folders, "_SPARE_BASES", (str(spare_base),))
        assert folders.remake(base / "user/run")
        yield base / "user/run"
        folders.remove_spare_folders()
        assert list(spare_base.iterdir()) == []


def remove(usual, _):
    shutil.rmtree(usual.parent)


def open_to_all(usual, _):
    usual.chmod(0o777)


def give_away_the_parent(usual, _):
    if os.getuid():
        pytest.skip("only root can give a folder away")
    shutil.rmtree(usual)
    os.chown(usual.parent, 12345, -1)


def fill_the_disk(usual, monkeypatch):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: SimpleNamespace(free=0 if path == usual else 2**30)
    )


@pytest.mark.parametrize("mishap", [remove, open_to_all, give_away_the_parent, fill_the_disk])
async def test_a_hub_listens_again_and_only_in_a_private_folder(usual, monkeypatch, mishap):
    hub = Hub(f"ipc://{usual}/hub", int)
    try:
        mishap(usual, monkeypatch)
        hub.restore()
        folder = folders.usable_folder(usual)
        assert folders.is_private(folder) and (folder == usual) == (mishap is remove)
        assert hub.endpoint == f"ipc://{folder}/hub" and is_served(hub.endpoint)
    finally:
        hub.close()
