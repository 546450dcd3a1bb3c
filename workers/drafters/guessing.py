"""Filling in the drafts of a round that the scheduler has left to the drafter."""

from collections.abc import Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from tf_actor.protocol.messages.to_worker import Reading, Round
from tf_actor.workers.drafters.base import Drafter
from tf_actor.workers.kernels.host import Host
from tf_actor.workers.peers import Peers


class Guessing:
    def __init__(self, drafter: Drafter, host: Host, peers: Peers, tokens: Tensor) -> None:
        self._drafter, self._host, self._peers, self._tokens = drafter, host, peers, tokens

    def warm_up(self) -> None:
        self._drafter.warm_up()
        self._fetch([Reading(len(self._tokens) - 1, 0, 0, 0, 1, guesses=1)] * 2)

    def fill_in(self, task: Round) -> Round:
        """This waits for the device, since grammars and a model's inputs on the host need the guesses."""
        self._drafter.run(task.readings)
        if not (guessing := [each for each in task.readings if each.guesses]):
            return task
        found = iter(self._fetch(guessing))
        drafts = {each.slot: [next(found) for _ in range(each.guesses)] for each in guessing}
        groups = [
            rows.with_guesses(drafts[rows.slot]) if rows.slot in drafts else rows for rows in task.groups
        ]
        return replace(task, groups=groups)

    def _fetch(self, readings: Sequence[Reading]) -> list[int]:
        """Every rank takes the first one's guesses, so that no copy of a drafter can make their rows differ."""
        mine = torch.cat([self._tokens[each.slot, each.end : each.end + each.guesses] for each in readings])
        guesses = self._host.download(self._peers.of_every_rank(mine)[0])
        self._host.mark().wait()
        return guesses.tolist()
