"""On a server's PYTHONPATH, this makes its workers' Triton interpreter less slow, and times each probe once."""

import runpy
import sys
from pathlib import Path

if "--multiprocessing-fork" in sys.orig_argv:
    from tf_actor.workers import entry

    run_worker = entry.run_worker

    def run_quick_worker(*arguments):
        runpy.run_path(str(Path(__file__).parents[2] / "support" / "interpreter.py"))["hasten_interpreter"]()
        run_worker(*arguments)

    entry.run_worker = run_quick_worker
elif "up" in sys.orig_argv:
    from tf_actor.actors.scheduler import calibration

    calibration._REPEATS = 1
