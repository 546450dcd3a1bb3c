"""A drafter that guesses a whole draft in one pass over a block of masks."""

from collections.abc import Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from tf_actor.protocol.families.drafting import Block
from tf_actor.protocol.messages.to_worker import Load, Reading, Rows
from tf_actor.workers.batches import BatchBuffers
from tf_actor.workers.drafters.base import Drafter, describe
from tf_actor.workers.kernels.interface import Kernels
from tf_actor.workers.models.heads import BlockHead, Blocks
from tf_actor.workers.sampler import Sampler


class BlockDrafter(Drafter):
    """What the target gave for the position before a token is stored at that token's own place in the seat.

    So a block, which starts with the last token that was read, lies at the place after it.
    """

    def __init__(self, kernels: Kernels, load: Load, sampler: Sampler, head: BlockHead, block: Block) -> None:
        super().__init__(kernels, load, sampler, head.make_pages)
        self._head, self._block = head, block
        self._in_seats, self._at_ends, self._within = (BatchBuffers(kernels, load.max_rows) for _ in range(3))
        shape, device = (load.slots + 1, block.rows), kernels.device
        self._block_tokens = torch.full(shape, block.mask_token, dtype=torch.int32, device=device)
        self._picked = torch.zeros(load.draft_rows, dtype=torch.int32, device=device)

    def run(self, readings: Sequence[Reading]) -> None:
        self._absorb(readings)
        if guessing := [each for each in readings if each.guesses]:
            self._guess(guessing, self._run_blocks(guessing))

    def _absorb(self, readings: Sequence[Reading]) -> None:
        readings, is_replayed = self._padded(readings)
        in_seats = describe(self._in_seats, [each.in_seat for each in readings], is_replayed)
        in_slots = describe(self._in_slots, [each.in_slot for each in readings], is_replayed)
        key = self._key("absorb", in_slots.rows, is_replayed)
        self._kernels.run(lambda: self._head.absorb(in_slots, self._caches, in_seats), key)

    def _run_blocks(self, readings: Sequence[Reading]) -> int:
        """Return how many rows ran."""
        size, count = self._block.rows, len(readings)
        for each in readings:
            self._block_tokens[each.seat, 0] = self._tokens[each.slot, each.end - 1]
        starts = [(each.seat, each.end - each.origin) for each in readings]
        starts += [(self._padding.seat, 0)] * (min(self._kernels.round_rows(count), self._load.slots) - count)
        blocks = Blocks(
            self._in_seats.describe_like_a_round([Rows(seat, start, size, False) for seat, start in starts]),
            self._at_ends.describe_like_a_round(
                [Rows(seat, start + size - 1, 1, False) for seat, start in starts for _ in range(size)]
            ),
            self._within.describe_like_a_round([Rows(seat, 0, size, False) for seat, _ in starts]),
        )
        key = self._key("blocks", blocks.seated.rows, not self._load.enforce_eager)
        self._kernels.run(lambda: self._head.run_blocks(self._block_tokens, self._caches, blocks), key)
        return blocks.seated.rows

    def _guess(self, readings: Sequence[Reading], rows: int) -> None:
        """Each draw may depend on the one before it, through a Markov head or a penalty, so they go step by step."""
        block = self._block
        steps = [
            [(index, each) for index, each in enumerate(readings) if each.guesses > step]
            for step in range(max(each.guesses for each in readings))
        ]
        wanted = [
            index * block.rows + block.first_guess + at for at, step in enumerate(steps) for index, _ in step
        ]
        picked = self._picked[: len(wanted)]
        self._kernels.host.upload(picked, torch.tensor(wanted, dtype=torch.int32))
        found: list[Tensor] = []
        self._kernels.run(lambda: found.append(self._head.logits(picked, rows)))
        for at, (step, logits) in enumerate(
            zip(steps, found[0].split_with_sizes([*map(len, steps)]), strict=True)
        ):
            self._draw_step([Rows.of_round(each.slot, each.end - 1 + at) for _, each in step], logits)

    def _draw_step(self, groups: Sequence[Rows], logits: Tensor) -> None:
        batch = self._in_slots.describe_round(groups)

        def draw() -> None:
            if self._head.markov:
                self._head.markov(self._tokens, batch, logits)
            self._draw(logits, batch)

        self._kernels.run(draw)

    def _rehearse(self, rows: int) -> None:
        self._absorb([self._padding] * rows)
        self._absorb([replace(self._padding, count=min(rows, self._padding_room))])
        streams = min(rows, self._load.slots)
        longest = self._block.rows - self._block.first_guess
        guesses = min(longest, self._load.draft_rows // streams, self._padding_room)
        for count in {1, guesses}:
            readings = [replace(self._padding, guesses=count)] * streams
            self._guess(readings, self._run_blocks(readings))
