"""The real checkpoint to test with."""

from pathlib import Path

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FILES = "config", "generation_config", "special_tokens_map", "tokenizer", "tokenizer_config"


def real_checkpoint(model=REAL_MODEL) -> Path:
    """File by file, which also works through a mirror of the hub that cannot list a commit's files."""
    from huggingface_hub import hf_hub_download

    for name in _FILES:
        hf_hub_download(model, f"{name}.json")
    return Path(hf_hub_download(model, "model.safetensors")).parent
