"""The record of every format that `protocol/families/formats.py` declares."""

from collections.abc import Callable
from typing import Any

from tf_actor.protocol.families.formats import Exl3, Format, Fp8, Grouped, Int4, Int8, Mxfp4, Nvfp4, Plain
from tf_actor.workers.formats.exl3 import Exl3Format
from tf_actor.workers.formats.fp8 import Fp8Format
from tf_actor.workers.formats.grouped import GroupedFormat
from tf_actor.workers.formats.mxfp4 import Mxfp4Format
from tf_actor.workers.formats.nvfp4 import Nvfp4Format
from tf_actor.workers.formats.plain import PlainFormat
from tf_actor.workers.formats.rounding import RoundedFormat

FORMATS: dict[type[Format], Callable[[Any], PlainFormat]] = {
    Plain: PlainFormat,
    Int8: RoundedFormat,
    Int4: RoundedFormat,
    Grouped: GroupedFormat,
    Fp8: Fp8Format,
    Mxfp4: Mxfp4Format,
    Nvfp4: Nvfp4Format,
    Exl3: Exl3Format,
}


def record_of(format: Format) -> PlainFormat:
    return FORMATS[type(format)](format)
