"""Tiny random checkpoints that see."""

import json
from pathlib import Path
from typing import Any

import torch

from tf_actor.workers.selftest.checkpoints.families import FAMILIES
from tf_actor.workers.selftest.checkpoints.tiny import TINY_LLAMA, randomise, write_tokenizer

TINY_TILE_SIZE = 34  # 8 patches, and 2 pixels that no patch covers

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEMPLATE_OF_EITHER = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TINY_TOWER = {
    "depth": 3,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_heads": 2,
    "patch_size": 4,
    "num_position_embeddings": 25,
}
TINY_IMAGE_TOKEN = 297
_TELLING_ROPE = {
    "rope_type": "default",
    "rope_theta": 100.0,
    "partial_rotary_factor": 0.5,
    "mrope_section": [4, 3, 1],
}
"""Every pair turns far within a picture, so a wrong coordinate shows."""


def write_tiny_idefics3(folder: Path, **text_overrides: Any) -> Path:
    """A picture takes up to 3 by 3 tiles and one more, of 16 tokens each."""
    from transformers import Idefics3Config, Idefics3ForConditionalGeneration

    _write_tokenizer(folder, ["<image>", "<fake_token_around_image>", "<global-img>"], None)
    encoder = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = Idefics3Config(
        text_config=TINY_LLAMA | {"model_type": "llama", "num_hidden_layers": 2} | text_overrides,
        vision_config=encoder | {"image_size": TINY_TILE_SIZE, "patch_size": 4},
        image_token_id=TINY_IMAGE_TOKEN,
        scale_factor=2,
    )
    model = Idefics3ForConditionalGeneration(config)
    randomise(model, torch.Generator().manual_seed(0))
    model.to(torch.bfloat16).save_pretrained(folder)
    processing = {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": 100},
        "max_image_size": {"longest_edge": TINY_TILE_SIZE},
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.3, 0.6, 0.5],
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processing))
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 16}))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": _TEMPLATE}))
    return folder


def write_tiny_qwen3_5(folder: Path, family: str = "qwen3_5", **text_overrides: Any) -> Path:
    """The decoder of one of `FAMILIES` gets a tower beside it."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    decoder = TINY_LLAMA | FAMILIES[family][1] | {"rope_parameters": dict(_TELLING_ROPE)} | text_overrides
    config = AutoConfig.for_model(
        family,
        text_config=decoder,
        vision_config=TINY_TOWER | {"out_hidden_size": decoder["hidden_size"]},
        image_token_id=TINY_IMAGE_TOKEN,
        tie_word_embeddings=decoder.get("tie_word_embeddings", False),
    )
    model, generator = AutoModelForImageTextToText.from_config(config), torch.Generator().manual_seed(0)
    randomise(model, generator)
    randomise_tower(model.model.visual, generator)
    model.to(torch.bfloat16).save_pretrained(folder)
    write_native_processor(folder)
    return folder


@torch.no_grad()
def randomise_tower(tower: Any, generator: torch.Generator) -> None:
    """The pixels and the learned positions count alike, and no more than a layer does."""
    randomise(tower, generator)
    filters = tower.patch_embed.proj.weight
    filters.normal_(0, filters[0].numel() ** -0.5, generator=generator)
    tower.pos_embed.weight.normal_(generator=generator)


def write_native_processor(folder: Path) -> None:
    """With `TINY_TOWER`, a picture takes from 4 to 120 tokens."""
    _write_tokenizer(folder, ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"], _TEMPLATE_OF_EITHER)
    processing = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": {"shortest_edge": 4 * 64, "longest_edge": 120 * 64},
        "patch_size": TINY_TOWER["patch_size"],
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.3, 0.6, 0.5],
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processing))


def _write_tokenizer(folder: Path, image_tokens: list[str], template: str | None) -> None:
    from transformers import AutoTokenizer

    write_tokenizer(folder, TINY_IMAGE_TOKEN)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(image_tokens, special_tokens=True)
    tokenizer.chat_template = template
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
