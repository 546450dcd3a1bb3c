"""Each slot's tokens and sampling state, and the tokens drawn from them."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from tf_actor.protocol.families.spec import MAX_SCORED_ROWS
from tf_actor.protocol.messages.generation import MAX_STOP_TOKENS, MAX_TOP_LOGPROBS, SampledToken, Sampling
from tf_actor.protocol.messages.to_worker import Open, Rows
from tf_actor.workers.kernels.interface import Batch, Draws, Kernels, Real, SamplerState, Whole

_MOST_UNCOUNTED = 16  # Counting costs a launch, and leaving a token uncounted costs every draw a little.


class Sampler:
    def __init__(self, kernels: Kernels, slots: int, context: int, vocabulary: int) -> None:
        def table(columns: int, dtype: torch.dtype, rows: int = slots) -> Tensor:
            return torch.empty(rows, columns, dtype=dtype, device=kernels.device)

        self._kernels = kernels
        self._alternatives = [0] * slots
        self._counted: dict[int, int] = {}
        """This is `Whole.COUNTED` of each slot that is adjusted."""
        columns, outputs = 1 + MAX_TOP_LOGPROBS, slots + MAX_SCORED_ROWS
        self.draws = Draws(table(columns, torch.int32, outputs), table(columns, torch.float32, outputs))
        self.state = SamplerState(
            tokens=table(context + 1, torch.int32),
            reals=table(len(Real), torch.float32),
            wholes=table(len(Whole), torch.int64),
            bias=table(vocabulary, torch.float32),
            counts=table(vocabulary, torch.int32),
            stop_tokens=table(MAX_STOP_TOKENS, torch.int32),
            allowed=table(-(-vocabulary // 32), torch.int32, outputs),
        )
        # A GPU loads a kernel when it first runs, which no stream should wait for.
        self.state.tokens[0, 0] = 0
        self._count(0, range(1))

    def open(self, request: Open) -> None:
        """Build a slot's state from the request alone, so that a replay finds what the first run had."""
        state, slot, sampling, upload = self.state, request.slot, request.sampling, self._kernels.host.upload
        vocabulary = state.bias.shape[1]
        tokens = torch.frombuffer(bytearray(request.tokens), dtype=torch.int32)
        self._alternatives[slot] = min(sampling.top_logprobs, vocabulary)
        wholes = {
            Whole.SEED: sampling.seed,
            Whole.TOP_K: min(sampling.top_k, vocabulary),
            Whole.TOP_LOGPROBS: self._alternatives[slot],
            Whole.ADJUSTED: _is_adjusted(sampling),
            Whole.STOP_TOKENS: len(sampling.stop_tokens),
            Whole.FIRST_STOP: request.prompt_length + sampling.min_tokens,
            Whole.FIRST_DRAW: request.prompt_length,
            Whole.MASKED: sampling.grammar is not None,
            Whole.COUNTED: len(tokens),
        }
        self._counted.pop(slot, None)
        upload(state.tokens[slot, : len(tokens)], tokens)
        upload(state.reals[slot], torch.tensor([getattr(sampling, column.name.lower()) for column in Real]))
        upload(state.wholes[slot], torch.tensor([int(wholes[column]) for column in Whole]))
        if sampling.stop_tokens:
            upload(state.stop_tokens[slot, : len(sampling.stop_tokens)], torch.tensor(sampling.stop_tokens))
        if _is_adjusted(sampling):
            bias, biased = torch.zeros(vocabulary), sampling.logit_bias
            bias[list(biased)] = torch.tensor(list(biased.values()), dtype=bias.dtype)
            in_prompt = tokens[: request.prompt_length].bincount(minlength=vocabulary) > 0
            generated = tokens[request.prompt_length :].bincount(minlength=vocabulary)
            upload(state.bias[slot], bias)
            upload(state.counts[slot], 2 * generated + in_prompt)
            self._counted[slot] = len(tokens)

    def count_certain_tokens(self, groups: Sequence[Rows]) -> None:
        """A group's first token is no guess, and nor is any before it."""
        for rows in groups:
            counted = self._counted.get(rows.slot)
            if counted is not None and rows.start - counted >= _MOST_UNCOUNTED:
                self._count(rows.slot, range(counted, rows.start))
                self._counted[rows.slot] = rows.start

    def _count(self, slot: int, positions: range) -> None:
        tokens = self.state.tokens[slot, positions.start : positions.stop]
        self.state.counts[slot].index_add_(0, tokens, torch.full_like(tokens, 2))
        self.state.wholes[slot, Whole.COUNTED].fill_(positions.stop)

    def write_drafts(self, groups: Sequence[Rows]) -> None:
        """The rows' draws then overwrite them, so the slot is right up to the first wrong guess and its fix."""
        for rows in groups:
            if rows.draft:
                places = self.state.tokens[rows.slot, rows.start + 1 : rows.start + rows.count]
                self._kernels.host.upload(places, torch.tensor(rows.draft, dtype=torch.int32))

    def allow(self, first_output: int, masks: Sequence[Tensor]) -> None:
        """Limit some of the next batch's draws, whose slot has a grammar."""
        for output, mask in enumerate(masks, first_output):
            self._kernels.host.upload(self.state.allowed[output], mask)

    def draw(self, logits: Tensor, batch: Batch) -> None:
        self._kernels.sample(logits, self.state, batch, self.draws)

    def fetch(self, slots: Sequence[int]) -> Callable[[], list[SampledToken]]:
        """Start copying the last draw, whose rows belonged to these slots. Read it once the device is past."""
        if not slots:
            return list
        download, count = self._kernels.host.download, len(slots)
        alternatives = [self._alternatives[slot] for slot in slots]  # a slot may be reopened meanwhile
        return partial(
            _read, download(self.draws.tokens[:count]), download(self.draws.logprobs[:count]), alternatives
        )


def _read(all_tokens: Tensor, all_logprobs: Tensor, alternatives: Sequence[int]) -> list[SampledToken]:
    return [
        SampledToken(token, logprob, tuple(zip(tokens[:count], logprobs[:count], strict=True)))
        for (token, *tokens), (logprob, *logprobs), count in zip(
            all_tokens.tolist(), all_logprobs.tolist(), alternatives, strict=True
        )
    ]


def _is_adjusted(sampling: Sampling) -> bool:
    return bool(sampling.logit_bias) or sampling.has_penalties
