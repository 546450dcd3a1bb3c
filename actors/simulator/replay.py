"""A trace replayed through the real scheduler, on a described machine."""

from array import array
from collections.abc import Mapping, Sequence

from tf_actor.actors.scheduler.machine import Machine
from tf_actor.actors.simulator.contents import VOCABULARY
from tf_actor.actors.simulator.storage import SimulatedTier
from tf_actor.actors.simulator.timing import Description
from tf_actor.actors.simulator.traffic import Conversation, Served, Turn
from tf_actor.actors.simulator.violations import require
from tf_actor.actors.simulator.world import Client, World, make_generation
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.spec import MAX_CONTEXT
from tf_actor.protocol.families.state import Paged, StateGroup
from tf_actor.protocol.messages.to_admin import Stats
from tf_actor.protocol.messages.to_gateway import GenerationEvent
from tf_actor.protocol.pages import PAGE_TOKENS, pages_for
from tf_actor.protocol.settings import DEFAULT_DISK_GIB, CacheSettings, SchedulerSettings
from tf_actor.protocol.tiers import TierName

_JITTER = 0.03
_REPLY_SECONDS = 0.0003
_MAX_LAYERS = 200
_HOST_GB_PER_S = 10
_NO_TIERS = CacheSettings()
_FIRST_TOKEN = VOCABULARY + MAX_CONTEXT
"""Simulated replies use the ids below this one. If prompts did too, drafts taken from them would come true."""
_TOKEN_IDS = 1 << 30


class _WatchedWorld(World):
    just_ended: list[Client]

    def _hear(self, message: GenerationEvent) -> None:
        super()._hear(message)
        if (client := self.clients[message.id]).ending:
            self.just_ended.append(client)


class _Talk:
    """It sends each turn of one conversation once those before it have ended."""

    def __init__(self, world: World, conversation: Conversation, salt: bytes) -> None:
        self.conversation, self._world, self._salt = conversation, world, salt
        self._unsent = dict(enumerate(conversation.turns))
        self._sent: dict[int, Client] = {}

    def send_due(self) -> None:
        for index, turn in list(self._unsent.items()):
            if all(each in self._sent and self._sent[each].ending for each in turn.after):
                caller = self.conversation.caller
                generation = make_generation(
                    f"{caller}/{index}", _tokens_of(turn), turn.output_tokens, user=caller, salt=self._salt
                )
                self._sent[index] = self._world.submit(self._world.now + turn.wait, generation)
                del self._unsent[index]


def simulate_replay(
    conversations: Sequence[Conversation],
    described: Description,
    settings: SchedulerSettings,
    seed: int,
    *,
    shares_cache: bool = False,
    cache: CacheSettings = _NO_TIERS,
    state: Mapping[StateGroup, int] | None = None,
) -> tuple[list[Served], Stats]:
    """Each conversation is a user of one key. As on a server, it has its own prefix cache unless they share one.

    `state` has the model's state groups, each with the bytes of a page. Otherwise there is one, as described.
    """
    state = state or {Paged(): max(1, round(described.token_bytes * PAGE_TOKENS))}
    machine, drafter = described.with_drafter(
        settings, _machine(conversations, described, settings, tuple(state))
    )
    world = _WatchedWorld(
        settings,
        machine,
        described.timing(_JITTER),
        seed=seed,
        tiers=_tiers(described, cache, tuple(state.values())),
        drafter=drafter,
    )
    world.reply_delay, world.just_ended = lambda: _REPLY_SECONDS, []
    talks = {
        each.caller: _Talk(world, each, b"" if shares_cache else each.caller.encode())
        for each in conversations
    }
    for talk in talks.values():
        talk.send_due()
    served: list[Served] = []
    turns = sum(len(each.turns) for each in conversations)
    while len(served) < turns:
        world.run(until=lambda: world.just_ended)
        require(world.just_ended, "everything finishes")
        for client in world.just_ended:
            talk = talks[client.generation.id.rpartition("/")[0]]
            served.append(_served(talk.conversation, client))
            talk.send_due()
        world.just_ended.clear()
        del world.history[:-1]  # Nothing here reads it, and an hour's tasks would fill the memory.
    return served, world.scheduler.stats()


def _machine(
    conversations: Sequence[Conversation],
    described: Description,
    settings: SchedulerSettings,
    groups: tuple[StateGroup, ...],
) -> Machine:
    """Unless its size is set, the KV cache has room for every turn."""
    if described.layers > _MAX_LAYERS:
        raise OperatorError(f"At most {_MAX_LAYERS} layers can be simulated.")
    lengths = [turn.tokens for each in conversations for turn in each.turns]
    pages = pages_for(settings.kv_cache_tokens or sum(length + PAGE_TOKENS for length in lengths))
    return Machine(described.layers, pages, min(max(lengths), pages * PAGE_TOKENS), groups)


def _tiers(described: Description, cache: CacheSettings, entry_bytes: tuple[int, ...]) -> list[SimulatedTier]:
    """There are only those that the settings ask for."""
    disk_gibibytes = cache.cache_dir_gib or (DEFAULT_DISK_GIB if cache.cache_dir else None)
    sizes: dict[TierName, tuple[float | None, float]] = {
        "host": (cache.cache_host_gib, _HOST_GB_PER_S),
        "disk": (disk_gibibytes, described.disk_gb_per_s),
    }
    return [
        SimulatedTier(name, int(gibibytes * 2**30), entry_bytes, speed * 1e9)
        for name, (gibibytes, speed) in sizes.items()
        if gibibytes
    ]


def _tokens_of(turn: Turn) -> "array[int]":
    tokens = array("i")
    for passage in turn.passages:
        first = _FIRST_TOKEN + passage.start % _TOKEN_IDS
        tokens.extend(range(first, first + len(passage)))
    return tokens


def _served(conversation: Conversation, client: Client) -> Served:
    if not client.arrivals:
        return Served(conversation, client.sent_at, client.ended_at)
    counts = client.generation.prompt_length, len(client.tokens), client.cached
    return Served(conversation, client.sent_at, client.ended_at, client.arrivals, *counts)
