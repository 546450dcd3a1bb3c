"""On the selftest's PYTHONPATH, this stands in for its checks: a case does what its name says, and `graphs` hangs."""

import os
import signal
import sys
import time


def stand_still():
    time.sleep(1000)


if "tf_actor.workers.selftest" in sys.orig_argv:
    import faulthandler

    faulthandler.register(signal.SIGUSR1)
    for line in sys.stdin:
        case = line.strip()
        if case == "crashes" and '"rank":1' not in sys.orig_argv[-1]:
            print("last words", file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        if case in ("crashes", "hangs") or '"stage":"graphs"' in sys.orig_argv[-1]:
            stand_still()
        print(f'{{"case": "{case}", "status": "passed"}}', flush=True)
    os._exit(0)
