"""The bytes of tokens that are easy to get wrong."""

import pytest
from tokenizers import Tokenizer, decoders, models

from tf_actor.actors.preparer.vocabulary import read_vocabulary


@pytest.mark.parametrize(
    ("decoder", "pieces"),
    [
        (decoders.ByteLevel(), {"Ġa": b" a", "ÿ": b"\xff", "▁a": "▁a".encode()}),
        (decoders.ByteFallback(), {"▁a": b" a", "<0xFF>": b"\xff"}),
        (decoders.Metaspace(), {"▁a": b" a", "<0xFF>": b"<0xFF>"}),
    ],
    ids=["byte level", "byte fallback", "metaspace"],
)
def test_each_kind_of_decoder_is_read(decoder, pieces):
    tokenizer = Tokenizer(models.BPE({name: token for token, name in enumerate(pieces)}, []))
    tokenizer.decoder = decoder
    assert read_vocabulary(tokenizer, len(pieces) + 1).pieces == [*pieces.values(), b""]
