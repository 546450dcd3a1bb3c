"""The model that runs each family of `protocol/families/registry.py`."""

from tf_actor.protocol.families.deepseek.shape import DeepSeekSpec
from tf_actor.protocol.families.dflash import DFlashSpec
from tf_actor.protocol.families.spec import ModelSpec
from tf_actor.workers.models.base import Model
from tf_actor.workers.models.deepseek.dspark import DSpark
from tf_actor.workers.models.deepseek.model import DeepSeekModel
from tf_actor.workers.models.deepseek.mtp import DeepSeekMtp
from tf_actor.workers.models.dflash import DFlash
from tf_actor.workers.models.gemma4.model import Gemma4
from tf_actor.workers.models.gpt_oss import GptOss
from tf_actor.workers.models.heads import Head
from tf_actor.workers.models.llama import Llama
from tf_actor.workers.models.qwen3_5.model import Qwen35
from tf_actor.workers.models.qwen3_5.mtp import Qwen35Mtp
from tf_actor.workers.models.qwen3_moe import Qwen3Moe
from tf_actor.workers.models.smollm3 import SmolLm3

MODELS: dict[str, type[Model]] = {
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
    "qwen3": Llama,
    "qwen3_moe": Qwen3Moe,
    "qwen3_5": Qwen35,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe": Qwen35,
    "qwen3_5_moe_text": Qwen35,
    "smollm3": SmolLm3,
    "gpt_oss": GptOss,
    "gemma4": Gemma4,
    "gemma4_text": Gemma4,
    "gemma4_unified": Gemma4,
    "gemma4_unified_text": Gemma4,
    "deepseek_v4": DeepSeekModel,
    "deepseek_ref": DeepSeekModel,
    "deepseek_v41": DeepSeekModel,
    "idefics3": Llama,
}


def head_for(spec: ModelSpec) -> type[Head]:
    """Return the head whose own layers this describes."""
    if isinstance(spec, DeepSeekSpec):
        return DSpark if spec.drafting and spec.drafting.block else DeepSeekMtp
    return DFlash if isinstance(spec, DFlashSpec) else Qwen35Mtp
