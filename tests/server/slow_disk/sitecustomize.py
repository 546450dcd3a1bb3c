"""On a server's PYTHONPATH, this makes a prompt's reads of Engram's tables wait while the file $STALLED exists."""

import os
import sys
import time
from pathlib import Path

MORE_THAN_A_STREAM_READS = 32

if "--multiprocessing-fork" in sys.orig_argv:
    from tf_actor.workers import entry

    run_worker = entry.run_worker

    def run_planted_worker(*arguments):
        from tf_actor.workers.models.deepseek.engram.tables import Table

        read, stalled = Table.read, Path(os.environ["STALLED"])

        def planted_read(self, rows, out):
            while len(rows) >= MORE_THAN_A_STREAM_READS and stalled.exists():
                stalled.with_suffix(".noticed").touch()
                time.sleep(0.01)
            read(self, rows, out)

        Table.read = planted_read
        run_worker(*arguments)

    entry.run_worker = run_planted_worker
