"""A small byte-level tokenizer with DeepSeek's control tokens. Recorded outputs depend on its ids."""

import json
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

BEGIN, END, PAD = (f"<｜{name}｜>" for name in ("begin▁of▁sentence", "end▁of▁sentence", "▁pad▁"))  # noqa: RUF001
# As in the real tokenizer, these are added tokens but not special ones.
_CONTROL = "<|System|> <|User|> <|Assistant|> <think> </think> |DSML| <|latest_reminder|>"
_WORDS = ("the", "The", "THE", " the", " The", " THE", "é", "É", " é", " e", " E", " a", " A", "in", "In")
# Like the real ones, some of these reach across the edge of a tag.
_PUNCTUATION = ("\n\n", "  ", "</", '="', '">', ">\n", '"</', ".</", "]</", "}</", ".\n", '":', '",')


def write_deepseek_tokenizer(folder: Path) -> int:
    """Returns how many ids it has."""
    bytes_as_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    names = [BEGIN, END, PAD, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = []
    for text in (*_PUNCTUATION, *_WORDS):
        [(name, _)] = bytes_as_letters.pre_tokenize_str(text)
        for merge in _merges_of(name, names):
            merges.append(merge)
            names.append("".join(merge))
    tokenizer = Tokenizer(models.BPE({name: token for token, name in enumerate(names)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = bytes_as_letters, decoders.ByteLevel()
    tokenizer.add_special_tokens([BEGIN, END, PAD])
    control = _CONTROL.replace("|", "\N{FULLWIDTH VERTICAL LINE}").split()
    tokenizer.add_tokens([AddedToken(name, normalized=True, special=False) for name in control])
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "add_bos_token": False,
        "add_eos_token": False,
        "bos_token": BEGIN,
        "eos_token": END,
        "pad_token": END,
    }
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
    return int(tokenizer.get_vocab_size())


def _merges_of(name: str, known: list[str]) -> list[tuple[str, str]]:
    """Its first letter and the rest, if that is known. Otherwise letter by letter."""
    if name[1:] in known:
        return [(name[0], name[1:])]
    return [(name[:end], name[end]) for end in range(1, len(name)) if name[: end + 1] not in known]
