"""On a server's PYTHONPATH, this times each probe once, since Triton's interpreter is slow."""

import sys

if "up" in sys.orig_argv:
    from tf_actor.actors.scheduler import calibration

    calibration._REPEATS = 1
