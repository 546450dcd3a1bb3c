"""The methods that models' own publishers use, and exllamav3's."""

from tf_actor.protocol.families.fields import Amount, Count, require
from tf_actor.protocol.families.formats import Codebook, Exl3, Fp8, Mxfp4, StoredFormats
from tf_actor.protocol.families.quantization.method import Method, checked_group, left_plain
from tf_actor.protocol.families.quantization.modelopt import ModelOpt


class Fp8Method(ModelOpt, kw_only=True):
    """ModelOpt may have requantised some layers of such a checkpoint. Those that it excludes stay as they were."""

    harmless = (*ModelOpt.harmless, "activation_scheme", "activation_scale_ub", "scale_fmt")

    fmt: str = "e4m3"
    weight_block_size: tuple[Count, Count] | None = None
    expert_dtype: str | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None

    def describe(self) -> StoredFormats:
        require("quantization_config.fmt", self.fmt, "e4m3")
        require("expert_dtype", self.expert_dtype, None, "fp8", "fp4")
        if self.weight_block_size:
            checked_group(self.weight_block_size[1])
        usual = Fp8(self.weight_block_size)
        plain = [*(self.modules_to_not_convert or ()), *(self.ignored_layers or ())]
        if self.quant_algo:
            super().describe()  # refuses an algorithm that we lack
        else:
            plain += self.ignore or ()
        experts = Mxfp4() if self.expert_dtype == "fp4" else usual
        return self.applied_to(StoredFormats(usual, experts, rules=left_plain(plain)))


class Mxfp4Method(Method, kw_only=True):
    harmless = ("modules_to_not_convert",)

    def describe(self) -> StoredFormats:
        return StoredFormats(routed_experts=Mxfp4())


class Exl3Method(Method, kw_only=True):
    harmless = "calibration", "out_scales", "mtp_bits", "vision_bits", "original_quantization_config"

    codebook: Codebook = "3inst"
    bits: Amount = 8
    avg_bits: Amount | None = None
    head_bits: Amount = 8

    def describe(self) -> StoredFormats:
        layers = Exl3(self.avg_bits or self.bits, self.codebook)
        if self.head_bits > 8:
            return StoredFormats(layers, layers)
        return StoredFormats(layers, layers, Exl3(self.head_bits, self.codebook))
