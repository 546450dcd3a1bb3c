"""The real checkpoint to test with."""

from pathlib import Path

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def real_checkpoint() -> Path:
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"])
    )
