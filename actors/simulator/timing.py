"""How long a simulated device takes. Its formula is not the scheduler's, so estimates stray from it."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tf_actor.actors.scheduler.machine import Machine
from tf_actor.actors.simulator.drafter import DrafterModel
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.drafting import Drafting, seating_for
from tf_actor.protocol.families.vision.kinds import Vision
from tf_actor.protocol.messages.to_worker import Encode, Round, Rows, Slice, streams_in
from tf_actor.protocol.settings import SchedulerSettings
from tf_actor.protocol.steps import stretches

_CHUNK_ROWS = 2048
_ATTENTION_SHARE = 0.25  # Attention holds this share of the weights that one row needs, and of its products.


@dataclass(frozen=True)
class Timing:
    """Times are in seconds, for all layers together."""

    layers: int
    weights: float
    """Reading every weight once takes this long."""
    active_share: float
    """One row needs this share of the weights, which is 1 for a dense model."""
    per_row: float
    per_pair: float
    """Attention takes this long for one query and one key."""
    per_key: float = 0.0
    """Reading one position of the cache takes this long."""
    jitter: float = 0.0
    per_step: float = 0.0
    """One step of encoding a tile takes this long."""
    per_step_token: float = 0.0
    """A step that attends takes this much longer for each of the tile's tokens."""
    expert_share: float | None = None

    @property
    def further_share(self) -> float:
        """Each row after the first needs this share of the weights that are still unread."""
        return self.expert_share or self.active_share

    def _attention(self, groups: Sequence[Rows]) -> float:
        if not (rows := sum(group.count for group in groups)):
            return 0.0
        pairs = sum(group.count * (group.start + group.count / 2) for group in groups)
        keys = sum(group.start + group.count for group in groups if group.count)
        products = _ATTENTION_SHARE * (self.weights * self.active_share + rows * self.per_row)
        return products + pairs * self.per_pair + keys * self.per_key

    def _mlp(self, groups: Sequence[Rows]) -> float:
        if not (rows := sum(group.count for group in groups)):
            return 0.0
        unread = (1 - self.active_share) * (1 - self.further_share) ** (rows - 1)
        read = 1 - unread - _ATTENTION_SHARE * self.active_share
        return self.weights * read + (1 - _ATTENTION_SHARE) * rows * self.per_row

    def expected(self, task: Round | Slice) -> float:
        riders, chunk = task.groups[: streams_in(task)], task.groups[streams_in(task) :]
        attention, mlp = self._attention(riders), self._mlp(riders)
        seconds = attention + mlp
        for stretch in stretches(task.steps) if isinstance(task, Slice) else ():
            together = riders + [rows.in_bands(stretch.bands) for rows in chunk]
            seconds += len(stretch.attention_layers) / self.layers * (self._attention(together) - attention)
            seconds += len(stretch.mlp_layers) / self.layers * (self._mlp(together) - mlp)
        return seconds

    def draw(self, task: Round | Slice, rng: random.Random) -> float:
        return self.expected(task) * rng.uniform(1 - self.jitter, 1 + self.jitter)

    def draw_encoding(self, encoding: Encode, vision: Vision, rng: random.Random) -> float:
        tokens, first, end = encoding.rows.count, encoding.first_step, encoding.end_step
        attending = sum(
            len(patches) for stage, patches in vision.stages(tokens, first, end) if 0 < stage <= vision.layers
        )
        seconds = (
            end - first
        ) * self.per_step + attending / vision.step_patches * tokens * self.per_step_token
        return seconds * rng.uniform(1 - self.jitter, 1 + self.jitter)


@dataclass(frozen=True)
class Description:
    """A machine and its model, in figures that an operator can measure."""

    layers: int
    prefill_tokens_per_s: float
    """This is measured on one 2,048-token prompt."""
    decode_tokens_per_s: float
    """This is measured on one stream."""
    prompt_tokens: int
    prompt_seconds: float
    """That long prompt takes this long alone, in 2,048-row chunks."""
    weights_ms: float | None = None
    """Reading every weight once takes this long. For a dense model, that is a decode round."""
    expert_share: float | None = None
    """A token uses this share of a layer's experts. Without it, a round's rows share weights only by chance."""
    token_bytes: float = 0.0
    """One token's KV cache takes so much on each node."""
    disk_gb_per_s: float = 2.0
    acceptance: float | None = None
    """With this it has a learned drafter, whose guess is right with this chance if those before it are."""
    draft_cost: float = 0.05
    """One guess costs the drafter this share of what a token costs the model."""

    def with_drafter(
        self, settings: SchedulerSettings, machine: Machine
    ) -> tuple[Machine, DrafterModel | None]:
        if self.acceptance is None:
            return machine, None
        seating = seating_for(Drafting(taps=(self.layers - 1,)), settings, machine.context)
        per_pass, per_row = (
            self.draft_cost / rate for rate in (self.decode_tokens_per_s, self.prefill_tokens_per_s)
        )
        return replace(machine, drafter=seating), DrafterModel(self.acceptance, per_pass, per_row)

    def timing(self, jitter: float) -> Timing:
        """Return the rates that reproduce these figures."""
        round_seconds = 1 / self.decode_tokens_per_s
        weights = max(round_seconds, (self.weights_ms or 0) / 1000)
        chunk_seconds, chunks = _CHUNK_ROWS / self.prefill_tokens_per_s, self.prompt_tokens / _CHUNK_ROWS
        if chunks < 2:
            raise OperatorError(f"The long prompt needs at least {2 * _CHUNK_ROWS} tokens.")
        deep_pairs = (self.prompt_tokens**2 - chunks * _CHUNK_ROWS**2) / 2
        per_pair = (self.prompt_seconds - chunks * chunk_seconds) / deep_pairs
        per_row = (chunk_seconds - weights) / _CHUNK_ROWS - per_pair * _CHUNK_ROWS / 2
        if per_pair < 0:
            raise OperatorError("These figures make the long prompt faster per token than a short one.")
        if not 0 < per_row < round_seconds:
            raise OperatorError(
                "These figures do not fit together: check the prefill rate against the others."
            )
        active = (round_seconds - per_row) / weights
        return Timing(
            self.layers, weights, active, per_row, per_pair, jitter=jitter, expert_share=self.expert_share
        )
