"""On a server's PYTHONPATH, this gives worker 1 the fault that FAULT names."""

import os
import sys
import threading

if "--multiprocessing-fork" in sys.orig_argv:
    from msgspec.structs import replace

    from tf_actor.workers import entry

    run_worker = entry.run_worker

    def hang(*_, **__):
        threading.Event().wait()

    def run_planted_worker(start):
        from tf_actor.workers import loop, meeting, runner
        from tf_actor.workers.peers import Peers

        gather = Peers.gather_columns
        faults = {
            "never connects": (meeting.dist, "init_process_group", hang),
            "never answers": (Peers, "gather_columns", hang),
            "garbles": (Peers, "gather_columns", lambda self, matrix, shares: gather(self, -matrix, shares)),
            "never loads": (runner, "open_weights", hang),
        }
        if start.rank == 1:
            setattr(*faults[os.environ["FAULT"]])
            # The faulty rank waits longer, so that it is its peer that complains.
            loop.join_peers = lambda load, *others: meeting.join_peers(
                replace(load, connect_seconds=200), *others
            )
        run_worker(start)

    entry.run_worker = run_planted_worker
