"""Pictures drawn on the spot, and a real checkpoint that sees them."""

import base64
import io
import random
from pathlib import Path

from PIL import Image, ImageDraw

REAL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def real_vision_checkpoint() -> Path:
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.safetensors"]
    return Path(snapshot_download(REAL_VISION_MODEL, allow_patterns=patterns, ignore_patterns=["*/*"]))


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
    from tf_actor.protocol.families.registry import read_model_spec
    from tf_actor.protocol.messages.to_preparer import ServedModel

    spec = read_model_spec(folder)
    return ServedModel("seer", "seer", str(folder), context, spec.vocab_size, spec.vision)


def spec_with_tower(**changes):
    """A tiny Llama stands in for the decoder."""
    from tf_actor.protocol.families.qwen3_5.vision_config import with_tower
    from tf_actor.protocol.families.registry import describe
    from tf_actor.workers.selftest.checkpoints.tiny import TINY_LLAMA
    from tf_actor.workers.selftest.checkpoints.vision import TINY_IMAGE_TOKEN, TINY_TOWER

    decoder = describe(TINY_LLAMA | {"model_type": "llama"})
    return with_tower(
        decoder, TINY_TOWER | {"out_hidden_size": decoder.hidden_size} | changes, TINY_IMAGE_TOKEN
    )
