import os
import subprocess

import pytest

from tests.support.server import short_folder
from tf_actor.protocol.errors import OperatorError
from tf_actor.recipes.setup import runtime


@pytest.fixture
def sockets(monkeypatch):
    """Where the private folder will be."""
    with short_folder() as base:
        monkeypatch.setenv("XDG_RUNTIME_DIR", str(base))
        yield base / f"tf-actor-{os.getuid()}"


def test_a_folder_that_others_can_enter_is_refused(sockets):
    sockets.mkdir()
    sockets.chmod(0o755)
    with pytest.raises(OperatorError, match="nobody else can enter"):
        runtime.private_folder()


def test_a_link_is_refused(sockets, tmp_path):
    sockets.symlink_to(tmp_path)
    with pytest.raises(OperatorError, match="must be a folder of yours"):
        runtime.private_folder()


def test_only_the_folders_of_dead_servers_are_swept(sockets):
    with subprocess.Popen(["true"]) as ended:
        pass
    kept = {f"run-{os.getppid()}", "run-1.old"}
    for name in (f"run-{ended.pid}", *kept):
        (runtime.private_folder() / name).mkdir()
    with runtime.server_folder() as own:
        assert {path.name for path in sockets.iterdir()} == kept | {own.name}
    assert not own.exists()


def test_a_file_is_never_replaced_by_the_admin_socket(tmp_path):
    (tmp_path / "notes").touch()
    with pytest.raises(OperatorError, match="is not a socket"):
        runtime.claim_socket_path(f"ipc://{tmp_path}/notes")
