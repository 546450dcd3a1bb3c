"""On a server's PYTHONPATH, this makes the file $DROPPED once a worker has dropped a chunk that was not its first."""

import os
import sys
from pathlib import Path

if "--multiprocessing-fork" in sys.orig_argv:
    from tf_actor.workers import entry

    run_worker = entry.run_worker

    def run_planted_worker(*arguments):
        from tf_actor.workers.runner import Runner

        launch, discard, starts = Runner.launch, Runner.discard, {}

        def planted_launch(self, task, *more, **named):
            starts.update((rows.slot, rows.start) for rows in task.groups)
            return launch(self, task, *more, **named)

        def planted_discard(self, slot):
            if starts[slot]:
                Path(os.environ["DROPPED"]).touch()
            discard(self, slot)

        Runner.launch, Runner.discard = planted_launch, planted_discard
        run_worker(*arguments)

    entry.run_worker = run_planted_worker
