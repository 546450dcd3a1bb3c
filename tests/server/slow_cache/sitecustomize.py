"""On a server's PYTHONPATH, this slows the disk cache as the file $DISK says, if it exists.

The file holds a number of megabytes a second, or `stuck`. With `cut`, a write stops halfway for good.
"""

import os
import sys
import time
from pathlib import Path

if "--multiprocessing-fork" in sys.orig_argv:
    from tf_actor.workers import entry

    run_worker = entry.run_worker

    def mode():
        return path.read_text() if (path := Path(os.environ["DISK"])).exists() else ""

    def take_time(size):
        while mode() == "stuck":
            time.sleep(0.01)
        if (speed := mode()).isdigit():
            time.sleep(size / 1e6 / int(speed))

    def run_planted_worker(*arguments):
        from tf_actor.workers.tiers.disk import DiskStore

        get, write = DiskStore.get, DiskStore._write

        def planted_get(self, name, size):
            take_time(size)
            return get(self, name, size)

        class Halting:
            def __iter__(self):
                yield bytes(100_000)
                Path(os.environ["DISK"] + ".noticed").touch()
                time.sleep(3600)

        def planted_write(self, path, parts):
            take_time(sum(map(len, parts)))
            write(self, path, Halting() if mode() == "cut" else parts)

        DiskStore.get, DiskStore._write = planted_get, planted_write
        run_worker(*arguments)

    entry.run_worker = run_planted_worker
