"""On a server's PYTHONPATH, this leaves the second worker room for 10 pages, and later ones for 300."""

import sys

if "--multiprocessing-fork" in sys.orig_argv:
    from tf_actor.workers import entry

    run_worker = entry.run_worker

    def run_planted_worker(start):
        from tf_actor.workers.runner import Runner

        measure, most = Runner.pages_that_fit, {1: 1000, 2: 10}.get(start.life, 300)
        Runner.pages_that_fit = lambda *arguments: min(measure(*arguments), most)
        run_worker(start)

    entry.run_worker = run_planted_worker
