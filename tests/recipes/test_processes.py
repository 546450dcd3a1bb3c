import multiprocessing
import os
import signal

import pytest

from tf_actor.protocol.system.children import ChildProcess
from tf_actor.protocol.system.process import follow_parent
from tf_actor.protocol.system.ssh import SshSession


async def test_ctrl_c_does_not_reach_a_child_that_is_still_importing():
    child = ChildProcess("newborn", follow_parent)
    [process] = [process for process in multiprocessing.active_children() if process.name == "newborn"]
    os.kill(process.pid, signal.SIGINT)
    assert await child.ended() == "exited with status 0"
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


async def test_a_session_that_ends_gives_its_last_words():
    session = await SshSession.start("far", ["sh", "-c", "read line; echo $line; exit 3"], "No way in.")
    assert await session.ended() == "lost its ssh session, which exited with status 3: No way in"
    await session.stop()


async def test_a_fault_in_relaying_a_sessions_output_is_raised(monkeypatch):
    monkeypatch.setattr(SshSession, "_log", lambda *_: 1 / 0)
    session = await SshSession.start("far", ["cat"], "a line")
    with pytest.raises(ZeroDivisionError):
        await session.ended()
    await session.stop()
