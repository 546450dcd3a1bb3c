"""The fixed cases. Prompts are token ids, so that their lengths are exact under any tokenizer."""

import hashlib
from itertools import cycle

from msgspec import Struct

from tf_actor.cli.client import Request

FIRST_TOKEN = 32
TOKEN_RANGE = 224
"""Ids 32 to 255 exist in every vocabulary, and most keep their control tokens elsewhere."""

_PROMPT_LENGTHS = (
    *(1, 2, 3, 7, 16, 24, 30, 48),  # under two pages; most cross a page edge while decoding
    *(31, 32, 33, 63, 64, 65, 95, 96, 97, 127, 128, 129),  # pages of 32 tokens
    *(245, 250),  # cross a segment edge while decoding
    *(255, 256, 257, 511, 512, 513),  # attention segments of 256 tokens, and small chunks
    *(1025, 2047, 2048, 2049),  # large chunks
)
_REPLY_LENGTHS = (16, 24, 40, 20, 33)

# There are eleven, so that the lengths on either side of an edge meet different settings at each edge.
_SAMPLING: dict[str, Request] = {
    "greedy": {"temperature": 0.0},
    "temperature": {"temperature": 1.0},
    "top-p": {"temperature": 0.9, "top_p": 0.9},
    "greedy-top-logprobs": {"temperature": 0.0, "logprobs": 5},
    "top-k": {"temperature": 1.2, "top_k": 20},
    "min-p": {"temperature": 1.0, "min_p": 0.05},
    "greedy-repetition": {"temperature": 0.0, "repetition_penalty": 1.3},
    "penalties": {"temperature": 0.8, "presence_penalty": 0.6, "frequency_penalty": 0.4},
    "logit-bias": {"temperature": 0.7, "logit_bias": {"65": 4.0, "101": 2.5, "48": -100.0}},
    "hot-top-logprobs": {"temperature": 1.5, "logprobs": 5},
    "combined": {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "min_p": 0.02, "repetition_penalty": 1.1},
}


class Case(Struct):
    name: str
    request: Request

    @property
    def total_tokens(self) -> int:
        return len(self.request["prompt"]) + int(self.request["max_tokens"])


def token_ids(key: str, length: int) -> list[int]:
    """They come from a hash, because `random` may change between Python versions."""
    return [FIRST_TOKEN + byte % TOKEN_RANGE for byte in hashlib.shake_128(key.encode()).digest(length)]


def built_in_cases() -> list[Case]:
    cases = []
    for length, reply_length, style in zip(_PROMPT_LENGTHS, cycle(_REPLY_LENGTHS), cycle(_SAMPLING)):
        name = f"{length}-{style}"
        request = {
            "prompt": token_ids(name, length),
            "max_tokens": reply_length,
            "seed": 1000 + length,
            "logprobs": 1,
            "return_tokens_as_token_ids": True,
        }
        cases.append(Case(name, request | _SAMPLING[style]))
    return cases
