"""Works out the bytes of every token once, so that detokenising in rank 0 is a table look-up.

llguidance's `decode_bytes` would not do: it drops the byte 0xFF, and cannot read a `Metaspace` decoder.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.messages.from_preparer import Vocabulary

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def read_vocabulary(tokenizer: Any, vocab_size: int) -> Vocabulary:
    """`tokenizer` is a `tokenizers.Tokenizer`."""
    spell = _speller(json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {})
    added = tokenizer.get_added_tokens_decoder()
    pieces = [
        added[token].content.encode() if token in added else spell(tokenizer.id_to_token(token) or "")
        for token in range(vocab_size)
    ]
    return Vocabulary(pieces, frozenset(token for token, entry in added.items() if entry.special))


def _speller(decoder: dict[str, Any]) -> Callable[[str], bytes]:
    """The result turns a token's name into bytes. A reply continues its prompt, so no first space is stripped."""
    steps = decoder.get("decoders", [decoder])
    kinds = {step.get("type") for step in steps}
    if "ByteLevel" in kinds:
        return partial(_spell_byte_level, {name: bytes([byte]) for byte, name in bytes_to_unicode().items()})
    if kinds & {"Metaspace", "Replace", "ByteFallback"}:
        return partial(_spell_sentencepiece, "ByteFallback" in kinds)
    raise OperatorError(
        f"its decoder, {decoder.get('type')}, is neither byte-level BPE nor in SentencePiece's style."
    )


def _spell_byte_level(alphabet: dict[str, bytes], name: str) -> bytes:
    try:
        return b"".join([alphabet[character] for character in name])
    except KeyError:
        return name.encode()


def _spell_sentencepiece(has_byte_tokens: bool, name: str) -> bytes:
    if has_byte_tokens and (match := _BYTE_TOKEN.fullmatch(name)):
        return bytes.fromhex(match[1])
    return name.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
