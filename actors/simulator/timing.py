"""How long a simulated device takes. Its formula is not the scheduler's, so estimates stray from it."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.messages.to_worker import Encode, Rows

_CHUNK_ROWS = 2048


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

    def expected(self, groups: Sequence[Rows], layers: int) -> float:
        rows = sum(group.count for group in groups)
        pairs = sum(group.count * (group.start + group.count / 2) for group in groups)
        keys = sum(group.start + group.count for group in groups)
        weights = self.weights * (1 - (1 - self.active_share) ** rows)
        every_layer = weights + rows * self.per_row + pairs * self.per_pair + keys * self.per_key
        return layers / self.layers * every_layer

    def draw(self, groups: Sequence[Rows], layers: int, rng: random.Random) -> float:
        return self.expected(groups, layers) * rng.uniform(1 - self.jitter, 1 + self.jitter)

    def draw_encoding(self, encoding: Encode, rng: random.Random) -> float:
        steps = encoding.end_step - encoding.first_step
        return steps * self.per_step * rng.uniform(1 - self.jitter, 1 + self.jitter)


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
        return Timing(
            self.layers, weights, (round_seconds - per_row) / weights, per_row, per_pair, jitter=jitter
        )
