"""Who shares the server. Callers form a tree, and each divides its share evenly among those under it.

Every request has a caller at each of three levels: its API key, the key that it showed to a router in front
of us, and its end user. A request that lacks one has a caller without a name there. The lower two are the key
holder's own word, so inventing more of them only divides what the key has.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from tf_actor.protocol.messages.generation import Generation

LEVELS = KEY, RELAYED_KEY, USER = range(3)
_REMEMBERED = 1024


@dataclass
class Holding:
    count: int = 0
    turn: int = 0
    """Of two callers who hold as many, the one with the lower turn has waited longer."""


@dataclass(eq=False)
class Branch:
    """What has callers under it: the whole server, or a caller."""

    slots: Holding = field(default_factory=Holding)
    seats: Holding = field(default_factory=Holding)
    turns_given: int = 0
    turn_in_line: int = 0
    """`waiting` has admitted this turn of the callers under it."""
    least_service: float = 0.0
    """`turns` counts no caller under it as having had less, so that nobody saves up time by staying away."""

    def next_turn(self) -> int:
        self.turns_given += 1
        return self.turns_given


@dataclass(eq=False, kw_only=True)
class Caller(Branch):
    path: tuple[str, ...]
    parent: Branch
    requests: int = 0
    queued: int = 0
    last_in_line: int = 0
    """`waiting` gave this turn to its latest request."""
    service: float = 0.0
    """`turns` has charged it for so many seconds of prefill."""


Chain = tuple[Caller, ...]
"""It has a caller for each of the `LEVELS`."""


class Callers:
    def __init__(self) -> None:
        self._server = Branch()
        self._known: dict[tuple[str, ...], Caller] = {}
        self._idle: OrderedDict[Caller, None] = OrderedDict()
        """They are kept for a while, or a caller who sends one prompt after another would never be charged."""

    def enter(self, generation: Generation) -> Chain:
        key, _, relayed_key = generation.caller.partition("/")
        names, chain = (key, relayed_key, generation.user), list[Caller]()
        for level in LEVELS:
            path, parent = names[: level + 1], chain[-1] if chain else self._server
            caller = self._known.get(path) or self._known.setdefault(path, Caller(path=path, parent=parent))
            if not caller.requests:
                self._idle.pop(caller, None)
                caller.slots.turn = caller.seats.turn = parent.next_turn()
                caller.last_in_line = 0
            caller.requests += 1
            chain.append(caller)
        return tuple(chain)

    def leave(self, chain: Chain) -> None:
        for caller in reversed(chain):  # So none is forgotten before those under it.
            caller.requests -= 1
            if not caller.requests:
                self._idle[caller] = None
        while len(self._idle) > _REMEMBERED:
            del self._known[self._idle.popitem(last=False)[0].path]
