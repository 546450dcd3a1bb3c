"""What the scheduler is told, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tf_actor.actors.scheduler.request import Request
from tf_actor.protocol.messages.to_admin import SetSettings
from tf_actor.protocol.messages.to_coordinator import FromGateway, Result
from tf_actor.protocol.messages.to_gateway import FinishReason, GenerationEvent
from tf_actor.protocol.messages.to_worker import SlotCommand
from tf_actor.protocol.tiers import Storage


class Crash:
    """The workers are gone, with their tasks, slots and pages."""


@dataclass(frozen=True)
class Recovery:
    """New workers are ready."""

    pages: int
    """Their cache has so many, which hold at least one context."""
    storage: Sequence[Storage] = ()
    has_drafter: bool = True


Event = FromGateway | Result | SetSettings | Crash | Recovery


@dataclass
class Commands:
    """The scheduler's answer to one event. The monitor reads the last four fields."""

    to_workers: list[SlotCommand] = field(default_factory=list)
    to_gateway: list[GenerationEvent] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    crash_explained: bool = False
    gaps: list[float] = field(default_factory=list)
    missed_bound: bool = False
    first_tokens: list[Request] = field(default_factory=list)
    endings: list[tuple[Request, FinishReason]] = field(default_factory=list)
