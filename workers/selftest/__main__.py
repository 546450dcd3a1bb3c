"""A process that runs one stage's cases. After any error it ends, since a GPU may be unusable from then on."""

import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable
from queue import Queue

import msgspec
import torch

from tf_actor.protocol.errors import OperatorError
from tf_actor.workers.selftest import bits
from tf_actor.workers.selftest.cases import CASES, Case
from tf_actor.workers.selftest.drafts import check_drafts
from tf_actor.workers.selftest.messages import Outcome, Setup
from tf_actor.workers.selftest.rig import Rig
from tf_actor.workers.selftest.timings import time_case
from tf_actor.workers.selftest.values import check_values

_CHECKS: dict[str, Callable[[Rig, Case], Outcome]] = {
    "values": check_values,
    "batches": bits.check_batches,
    "slices": bits.check_slices,
    "graphs": bits.check_graphs,
    "ranks": bits.check_ranks,
}
_CHECKS_BY_NAME: dict[str, Callable[[Rig, str], Outcome]] = {"drafts": check_drafts, "kernels": time_case}


def _serve(setup: Setup) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints must not pass for an answer
    names: Queue[str] = Queue(maxsize=1)
    threading.Thread(target=_read_names, args=(names,), daemon=True).start()
    torch.set_num_threads(1)  # a second pool of spinning threads would starve the kernels' own
    rig = Rig(setup)
    for name in iter(names.get, None):
        by_name = _CHECKS_BY_NAME.get(setup.stage)
        outcome = by_name(rig, name) if by_name else _CHECKS[setup.stage](rig, CASES[name])
        answers.write(msgspec.json.encode(outcome) + b"\n")


def _read_names(names: Queue[str]) -> None:
    """The input ends with the parent, and then so does a check that hangs."""
    for line in os.fdopen(os.dup(sys.stdin.fileno()), encoding="utf-8"):
        names.put(line.strip())
    os._exit(0)


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, all_threads=False)  # the parent asks where a late check stands
    try:
        _serve(msgspec.json.decode(sys.argv[1], type=Setup))
    except OperatorError as error:
        sys.exit(str(error))
