import multiprocessing
import os
import signal

from tf_actor.protocol.children import ChildProcess
from tf_actor.protocol.process import follow_parent


async def test_ctrl_c_does_not_reach_a_child_that_is_still_importing():
    child = ChildProcess("newborn", follow_parent)
    [process] = [process for process in multiprocessing.active_children() if process.name == "newborn"]
    os.kill(process.pid, signal.SIGINT)
    assert await child.ended() == "exited with status 0"
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, [])
