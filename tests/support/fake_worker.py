"""Stands in for `workers/loop.py`: it speaks the real messages, but loads no weights and no torch.

Each token follows from the seed and from every token before it, so a reply that is resumed wrongly differs.
"""

import time
import zlib

from tests.support.preloading import set_process_name
from tf_actor.protocol.messages.generation import SampledToken
from tf_actor.protocol.messages.to_coordinator import Ready, TaskDone
from tf_actor.protocol.messages.to_supervisor import Allocated, Connected, Loaded
from tf_actor.protocol.messages.to_worker import Allocate, Load, Open, Prepare, Task, finished_groups
from tf_actor.protocol.pages import pack_tokens, unpack_tokens

PROCESS_NAME = "fake-worker"

_PAGES = 10_000
_TASK_SECONDS = 0.0005
_TOKENS = range(50, 80)


def serve(link, start, store):
    set_process_name(PROCESS_NAME)
    slots = {}
    while True:
        match message := link.receive():
            case Load():
                layers = message.spec.layers
                link.send(Connected())
                link.send(Loaded(_PAGES))
            case Allocate():
                link.send(Allocated())
            case Open():
                slots[message.slot] = _Slot(message)
            case Prepare(ticket):
                link.send(Ready(ticket))
            case _ if isinstance(message, Task) and start.rank == 0:
                time.sleep(_TASK_SECONDS)
                tokens = tuple(slots[rows.slot].draw(rows) for rows in finished_groups(message, layers))
                link.send(TaskDone(message.id, _TASK_SECONDS, tokens))


class _Slot:
    def __init__(self, opening):
        self._tokens, self._sampling = unpack_tokens(opening.tokens), opening.sampling

    def draw(self, rows):
        """Of a draft, no guess is accepted."""
        assert not rows.scored, "the fake worker scores no prompt"
        if not rows.sample:
            return ()
        end = rows.start + rows.count - len(rows.draft)
        number = zlib.crc32(self._tokens[:end], self._sampling.seed % 2**32)
        token = _TOKENS[number % len(_TOKENS)]
        self._tokens[end : end + 1] = unpack_tokens(pack_tokens([token]))
        logprob = -number / 2**32
        rivals = tuple((rival, logprob - 1) for rival in _TOKENS[: self._sampling.top_logprobs])
        return (SampledToken(token, logprob, rivals),)
