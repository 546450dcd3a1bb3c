"""Tiny random decoders, as transformers writes them."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TINY_LLAMA = {
    "vocab_size": 300,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def write_tiny_llama(folder: Path, **options: Any) -> Path:
    return write_tiny_model(folder, "llama", **options)


def write_tiny_model(
    folder: Path,
    model_type: str,
    *,
    dtype: torch.dtype = torch.bfloat16,
    seed: int = 0,
    max_shard_size: str = "1GB",
    around: dict[str, Any] | None = None,
    **config_overrides: Any,
) -> Path:
    """A random model that the server can serve. Text takes one token per byte; `<|im_end|>` (2) ends a reply.

    With `around`, the decoder is nested in a larger model with these keys.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    decoder = TINY_LLAMA | config_overrides
    config = decoder if around is None else deepcopy(around) | {"text_config": decoder}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **config))
    randomise(model, torch.Generator().manual_seed(seed))
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    write_tokenizer(folder, model.config.get_text_config().vocab_size)
    return folder


@torch.no_grad()
def randomise(model: torch.nn.Module, generator: torch.Generator) -> None:
    """Every term gets a size near 1. The usual small weights and zero biases would hide a wrong one."""
    for name, parameter in model.named_parameters():
        _randomise_parameter(name, parameter, generator)
    for name, module in model.named_modules():
        if hasattr(module, "layer_scalar"):
            module.get_buffer("layer_scalar").uniform_(0.4, 0.9, generator=generator)
        # Attention that does not scale its scores has norms that learnt to.
        if name.endswith("self_attn") and getattr(module, "scaling", None) == 1:
            gain = module.get_parameter("q_norm.weight")
            gain *= 2 * len(gain) ** -0.5


def _randomise_parameter(name: str, parameter: torch.Tensor, generator: torch.Generator) -> None:
    if name.endswith("norm.weight") and not parameter.any():  # It is added to one.
        parameter.uniform_(-0.5, 0.5, generator=generator)
    elif name.endswith("A_log"):  # Some heads forget in a step, and others remember for hundreds.
        parameter.uniform_(-7, 1, generator=generator)
    elif name.endswith("bias") and "norm" not in name:
        parameter.normal_(0, 0.5, generator=generator)
    elif name.endswith("sinks"):
        parameter.normal_(2, 2, generator=generator)
    elif "norm" in name or parameter.dim() == 1:
        parameter.uniform_(0.5, 1.5, generator=generator)
    else:
        parameter.normal_(0, 1.5 * parameter.shape[1] ** -0.5, generator=generator)


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Control tokens, the 256 bytes, then words that no text encodes to, so that every id has a spelling."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    names = [*_CONTROL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    names += [f"word{token}" for token in range(len(names), vocab_size)]
    tokenizer = Tokenizer(models.BPE({name: token for token, name in enumerate(names)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_CONTROL_TOKENS)
    pad, bos, eos = _CONTROL_TOKENS
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=pad, bos_token=bos, eos_token=eos, chat_template=_CHATML
    ).save_pretrained(folder)
