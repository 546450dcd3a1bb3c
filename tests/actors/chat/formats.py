"""A stand-in checkpoint for each chat format, and what a worker's masks let its replies be."""

import json
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from tokenizers import Tokenizer

from tests.actors.chat import tagged
from tests.actors.chat.test_grammars import hermes, llama, mistral, mistral_args
from tests.actors.gateway.conversations import (
    HARMONY_TEMPLATE,
    HERMES_TEMPLATE,
    LLAMA_TEMPLATE,
    MARKERS,
    MISTRAL_MARKERS,
    MISTRAL_TEMPLATES,
    prepare,
    with_special_markers,
)
from tests.actors.gateway.harness import HELLO
from tf_actor.actors.chat.formats.deepseek.parser import CLOSE, OPEN
from tf_actor.actors.chat.formats.harmony import parser as harmony
from tf_actor.actors.preparer.preparer import Preparer
from tf_actor.protocol.messages.from_preparer import Prepared
from tf_actor.protocol.messages.to_preparer import ServedModel
from tf_actor.protocol.messages.to_worker import Open
from tf_actor.protocol.pages import pack_tokens
from tf_actor.workers.grammars import Grammars
from tf_actor.workers.selftest.checkpoints.deepseek_tokenizer import write_deepseek_tokenizer

FORMATS = "hermes", "llama3", "mistral", "mistral_args", "harmony", "dsml", "qwen_xml", "gemma4"


class Checkpoint:
    def __init__(self, served: ServedModel, format: str = "hermes") -> None:
        self.format, self.preparer, self.size = format, Preparer(served), served.vocab_size
        self._tokenizer = Tokenizer.from_file(f"{served.folder}/tokenizer.json")
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._grammars = Grammars(Path(served.folder), served.vocab_size)

    def prepare(self, fields, dialect="chat"):
        return prepare(self.preparer, dialect, {"messages": HELLO} | fields)

    def sampling(self, fields, dialect="chat"):
        prepared = self.prepare(fields, dialect)
        assert isinstance(prepared, Prepared), prepared
        return prepared.generation.sampling

    def tokens(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def next_tokens(self, sampling, generated):
        """As a worker finds them that starts from these tokens."""
        self._grammars.open(Open(0, pack_tokens([0, *generated]), 1, sampling))
        return self._mask()

    def allows(self, fields, replies, dialect="chat"):
        sampling = self.sampling(fields, dialect)
        return [self.follows(sampling, self.tokens(reply)) for reply in replies]

    def follows(self, sampling, tokens):
        """Whether a worker could draw these one by one, and then stop."""
        allowed = self.next_tokens(replace(sampling, stop_tokens=sampling.stop_tokens[:1]), [])
        for token in tokens:
            if token not in allowed:
                return False
            self._grammars.note_draws(0, lambda token=token: [token])
            allowed = self._mask()
        return sampling.stop_tokens[0] in allowed

    def call(self, arguments, name="weather"):
        """A whole reply that is one call."""
        if self.format in ("qwen_xml", "gemma4"):
            return self.answer((tagged.qwen if self.format == "qwen_xml" else tagged.gemma)(arguments, name))
        written = json.dumps(arguments, ensure_ascii=False)
        if self.format == "harmony":
            return f"<|channel|>commentary to=functions.{name}<|message|>{written}"
        if self.format != "dsml":
            writers = {"hermes": hermes, "llama3": llama, "mistral": mistral, "mistral_args": mistral_args}
            return writers[self.format](written, name)
        tags = "".join(
            f'{OPEN}parameter name="{key}" string="false">{json.dumps(value)}{CLOSE}parameter>\n'
            for key, value in arguments.items()
        )
        call = f'{OPEN}invoke name="{name}">\n{tags}{CLOSE}invoke>\n'
        return f"</think>{OPEN}tool_calls>\n{call}{CLOSE}tool_calls>"

    def answer(self, text):
        openings = {"harmony": "<|channel|>final<|message|>", "dsml": "</think>", "qwen_xml": "</think>"}
        return openings.get(self.format, "") + text

    def draw(self, sampling, choose, limit):
        """A reply whose tokens `choose` takes from those allowed, or None if it has not stopped by `limit`."""
        allowed, drawn = self.next_tokens(sampling, []), []
        while len(drawn) < limit:
            drawn.append(choose(allowed))
            if drawn[-1] in sampling.stop_tokens:
                return drawn
            self._grammars.note_draws(0, lambda: drawn[-1:])
            allowed = self._mask()
        return None

    def _mask(self):
        bits = np.unpackbits(self._grammars.next_masks(0)[0].numpy().view(np.uint8), bitorder="little")
        return set(np.flatnonzero(bits).tolist())


def checkpoint_in(format: str, tiny, folder: Path) -> Checkpoint:
    if format == "dsml":
        size = write_deepseek_tokenizer(folder)
        (folder / "config.json").write_text('{"model_type": "deepseek_v4"}')
        return Checkpoint(ServedModel("deep", "deep", str(folder), 8192, size), format)
    if format in ("hermes", "llama3"):
        served = tiny(HERMES_TEMPLATE, MARKERS) if format == "hermes" else tiny(LLAMA_TEMPLATE)
    elif format == "qwen_xml":
        served = tiny(tagged.QWEN_TEMPLATE, tagged.QWEN_MARKERS)
    elif format == "gemma4":
        served = with_special_markers(tiny(tagged.GEMMA_TEMPLATE, tagged.GEMMA_MARKERS))
    elif format == "harmony":
        served = with_special_markers(tiny(HARMONY_TEMPLATE, harmony.MARKERS))
    else:
        served = with_special_markers(tiny(MISTRAL_TEMPLATES[format], MISTRAL_MARKERS))
    return Checkpoint(replace(served, max_model_len=1 << 16), format)
