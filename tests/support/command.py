"""The `tf-actor` command, with its children forked from preloaded processes or with a fake worker.

multiprocessing runs this file again in each child, so the children of a pool's engine are covered too.
"""

import json
import os
import sys

from tests.support import fake_worker
from tests.support.preloading import fork_children_from
from tf_actor.cli.main import main

fork_children_from(json.loads(os.environ.get("FORK_SERVERS", "{}")))
if "FAKE_WORKER" in os.environ:
    sys.modules["tf_actor.workers.loop"] = fake_worker

if __name__ == "__main__":
    sys.exit(main())
