import pytest

from tests.support.checkpoints import REAL_MODEL, real_checkpoint
from tests.support.server import running_server


@pytest.fixture(scope="package")
def shared_server():
    """The real model, on which a long prompt or reply lasts long enough to be watched."""
    flags = "--served-model-name", REAL_MODEL, "--parallel", 2
    with running_server(real_checkpoint(), *flags, all_cores=True) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.wait_until_idle()
    assert shared_server.stats()["pages_in_use"] == 0
    assert "Traceback" not in shared_server.log
