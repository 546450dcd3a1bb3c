"""Pictures drawn on the spot, and checkpoints that see them."""

import base64
import io
import json
import random
from pathlib import Path

import torch
from PIL import Image, ImageDraw

from tests.support.checkpoints import _TINY_LLAMA, _randomise, _write_tokenizer

REAL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TINY_TILE_SIZE = 34  # 8 patches, and 2 pixels that no patch covers

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def real_vision_checkpoint() -> Path:
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.safetensors"]
    return Path(snapshot_download(REAL_VISION_MODEL, allow_patterns=patterns, ignore_patterns=["*/*"]))


def write_tiny_idefics3(folder: Path) -> Path:
    """A random one. A picture takes up to 3 by 3 tiles and one more, of 16 tokens each."""
    from transformers import AutoTokenizer, Idefics3Config, Idefics3ForConditionalGeneration

    _write_tokenizer(folder, 297)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<image>", "<fake_token_around_image>", "<global-img>"], special_tokens=True)
    tokenizer.chat_template = None
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    encoder = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = Idefics3Config(
        text_config=_TINY_LLAMA | {"model_type": "llama", "num_hidden_layers": 2},
        vision_config=encoder | {"image_size": TINY_TILE_SIZE, "patch_size": 4},
        image_token_id=297,
        scale_factor=2,
    )
    model = Idefics3ForConditionalGeneration(config)
    _randomise(model, torch.Generator().manual_seed(0))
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


def reference_inputs(folder, turns, images):
    """What transformers' own processor makes of a conversation."""
    from transformers import Idefics3Processor

    processor = Idefics3Processor.from_pretrained(folder)
    text = processor.apply_chat_template(turns, add_generation_prompt=True)
    return processor(text=text, images=[images], add_special_tokens=False, return_tensors="pt")


def noise(width, height, seed=0, mode="RGB"):
    return Image.frombytes(mode, (width, height), random.Random(seed).randbytes(width * height * len(mode)))


def red_circle(size=512):
    image = Image.new("RGB", (size, size), "white")
    ImageDraw.Draw(image).circle((size / 2, size / 2), size / 3, fill="red")
    return image


def file_of(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(image):
    file = image if isinstance(image, bytes) else file_of(image)
    return "data:image/png;base64," + base64.b64encode(file).decode()


def question(*parts):
    """Chat messages of texts, and of pictures or their files."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def reference_question(*parts):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts
    ]
    return [{"role": "user", "content": content}], [part for part in parts if not isinstance(part, str)]


def served_model(folder, context=2048):
    from tf_actor.protocol.model import read_model_spec
    from tf_actor.protocol.to_preparer import ServedModel

    spec = read_model_spec(folder)
    return ServedModel("seer", "seer", str(folder), context, spec.vocab_size, spec.vision)
