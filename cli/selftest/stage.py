"""What every stage has in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from tf_actor.workers.selftest.messages import Outcome


@dataclass(frozen=True)
class Stage(ABC):
    """It starts its own processes, so whatever befell an earlier stage cannot reach it."""

    name: str
    summary: str
    limit_seconds: float

    @abstractmethod
    async def run(self) -> list[Outcome]:
        """A crash or a hang is an outcome like any other."""

    @property
    def out_of_time(self) -> str:
        return f"The stage ran past its limit of {self.limit_seconds:g} s."


@dataclass(frozen=True)
class Skipped(Stage):
    reason: str

    async def run(self) -> list[Outcome]:
        return [Outcome(self.name, "skipped", self.reason)]
