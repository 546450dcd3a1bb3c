import json
from pathlib import Path

import pytest
import pytest_asyncio
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from tests.actors.gateway.harness import fork_preparers, listening_gateway
from tests.support.checkpoints import REAL_MODEL, real_checkpoint
from tf_actor.actors.gateway.gateway import ServedModel
from tf_actor.actors.http import limits


@pytest.fixture(scope="session")
def smol() -> ServedModel:
    """Its vocabulary is padded past the tokenizer's 49,152 tokens, as many models' are."""
    return ServedModel("smol", REAL_MODEL, str(real_checkpoint()), 8192, 49_160)


@pytest.fixture(scope="session")
def reference(smol):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(smol.folder)


@pytest.fixture(scope="session")
def preparer(smol):
    from tf_actor.actors.preparer.preparer import Preparer

    return Preparer(smol)


@pytest.fixture
def tiny(tmp_path):
    """Makes a checkpoint in Llama 2's style: byte fallback, and a tokenizer that adds BOS."""

    def make(template: str | None = None, added: tuple[str, ...] = (), context: int = 2048) -> ServedModel:
        names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
        vocab = {name: token for token, name in enumerate(names)}
        tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a")], unk_token="<unk>", byte_fallback=True))
        tokenizer.add_special_tokens(names[:3])
        tokenizer.add_tokens(list(added))
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        if template:
            Path(tmp_path, "chat_template.jinja").write_text(template)
        return ServedModel("tiny", "tiny", str(tmp_path), context, len(names) + len(added))

    return make


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_server(smol):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "TICK_SECONDS", 0.05)
        fork_preparers(patch)
        async with listening_gateway() as harness:
            await harness.make_ready(smol)
            yield harness


@pytest.fixture
def server(shared_server):
    yield shared_server
    heard = shared_server.coordinator.heard
    assert [heard.get_nowait() for _ in range(heard.qsize())] == [], "unexpected messages"
