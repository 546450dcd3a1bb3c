"""On the selftest's PYTHONPATH, this makes every collective lose its data."""

import sys

if "tf_actor.workers.selftest" in sys.orig_argv:
    from tf_actor.workers.peers import Peers

    Peers.gather_columns = lambda *_: None
