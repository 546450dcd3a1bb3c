"""The built-in load: people chatting, agents looping on a shared preamble, and somebody pasting documents.

Everybody waits for a reply before going on. The sizes suit a small model on a few cores. Each pair of numbers is
a range, of tokens or of seconds.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

from tf_actor.actors.simulator.traffic import Conversation, Text, Turn

DOCUMENTS = "documents"


@dataclass(frozen=True)
class _Habit:
    kind: str
    caller: str
    callers: int
    turns: int
    preamble: int
    """Every prompt of this kind begins with the same tokens."""
    message: tuple[int, int]
    reply: tuple[int, int]
    start: tuple[float, float]
    think: tuple[float, float]
    keeps_history: bool = True


_HABITS = (
    _Habit("chat", "person", 4, 4, 64, message=(15, 100), reply=(40, 200), start=(0.1, 10), think=(2, 8)),
    _Habit(
        "agents", "agent", 3, 6, 1500, message=(60, 700), reply=(25, 120), start=(0.1, 10), think=(0.2, 2)
    ),
    _Habit(
        DOCUMENTS,
        "reader",
        callers=1,
        turns=3,
        preamble=64,
        message=(2000, 4500),
        reply=(50, 120),
        start=(4, 8),
        think=(2, 8),
        keeps_history=False,
    ),
)


def mixed_load(seed: int) -> list[Conversation]:
    rng, text = random.Random(seed), Text()
    conversations = []
    for habit in _HABITS:
        preamble = text.fresh(habit.preamble)
        for number in range(1, habit.callers + 1):
            turns = list(_turns(habit, preamble, text, rng))
            conversations.append(Conversation(f"{habit.caller}-{number}", habit.kind, turns))
    return conversations


def _turns(habit: _Habit, preamble: range, text: Text, rng: random.Random) -> Iterator[Turn]:
    def draw(bounds: tuple[float, float]) -> float:
        """Small values are commoner than large ones, as in recorded traffic."""
        return math.exp(rng.uniform(*map(math.log, bounds)))

    history: tuple[range, ...] = (preamble,)
    for index in range(habit.turns):
        prompt, reply = (*history, text.fresh(round(draw(habit.message)))), round(draw(habit.reply))
        if index:
            yield Turn(prompt, reply, draw(habit.think), after=(index - 1,))
        else:
            yield Turn(prompt, reply, rng.uniform(*habit.start))
        if habit.keeps_history:
            history = (*prompt, text.fresh(reply))
