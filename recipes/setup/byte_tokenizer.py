"""A tokenizer for a model of which only the config is known. Text takes one token for each byte."""

import msgspec

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.deepseek.shape import DeepSeekSpec
from tf_actor.protocol.families.spec import ModelSpec

_BEGIN, _END = "<|im_start|>", "<|im_end|>"
_IMAGE, _AROUND_IMAGES = "<image>", ("<fake_token_around_image>", "<global-img>")
_TEXT = "{{ message.content }}"
_PARTS = (
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
)
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\nCONTENT<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SPACE = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"


def byte_tokenizer_files(spec: ModelSpec) -> dict[str, bytes]:
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

    end, *others = controls = _control_tokens(spec)
    names = _every_name(spec, [*controls, *sorted(pre_tokenizers.ByteLevel.alphabet())])
    tokenizer = Tokenizer(models.BPE({name: token for token, name in enumerate(names)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([end, *([_IMAGE] if spec.vision else [])])
    # The markers of DeepSeek's format must stay visible to the parser of replies.
    tokenizer.add_tokens(
        [AddedToken(name, special=not isinstance(spec, DeepSeekSpec), normalized=False) for name in others]
    )
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": end,
        "chat_template": _TEMPLATE.replace("CONTENT", _PARTS if spec.vision else _TEXT),
    }
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": msgspec.json.encode(config),
    }


def _control_tokens(spec: ModelSpec) -> list[str]:
    """The first ends a reply."""
    if not isinstance(spec, DeepSeekSpec):
        return [_END, _BEGIN, *(_AROUND_IMAGES if spec.vision else ())]
    from deepseek_recipe import SpecialToken as Token

    turns = Token.Eos, Token.Bos, Token.System, Token.User, Token.Assistant, Token.LatestReminder
    return [token.default_str() for token in (*turns, Token.ThinkingStart, Token.ThinkingEnd, Token.Dsml)]


def _every_name(spec: ModelSpec, needed: list[str]) -> list[str]:
    """The other ids are spelt as numbers that no text encodes to, so that each drawn token streams some text."""
    count = spec.vocab_size - bool(spec.vision)
    if count < len(needed):
        raise OperatorError(
            f"The model has no tokenizer.json, and its {spec.vocab_size} tokens are too few for a byte-level one."
        )
    names = [*needed, *(f"{_SPACE}{token}" for token in range(len(needed), count))]
    if spec.vision:
        names.insert(spec.vision.image_token, _IMAGE)
    return names
