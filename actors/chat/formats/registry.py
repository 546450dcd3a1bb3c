"""Every chat format. A template has the first one that it matches."""

from tf_actor.actors.chat.formats.deepseek.format import DSML_V4, DSML_V41
from tf_actor.actors.chat.formats.gemma.format import GEMMA4
from tf_actor.actors.chat.formats.harmony.format import HARMONY
from tf_actor.actors.chat.formats.hermes import HERMES, HERMES_IN_PLAIN_TURNS
from tf_actor.actors.chat.formats.llama3 import LLAMA3
from tf_actor.actors.chat.formats.mistral import MISTRAL, MISTRAL_ARGS
from tf_actor.actors.chat.formats.qwen.format import QWEN_XML
from tf_actor.actors.chat.formats.record import ChatFormat
from tf_actor.protocol.messages.from_preparer import Markup

FORMATS = {
    each.name: each
    for each in (HERMES, LLAMA3, HARMONY, MISTRAL, MISTRAL_ARGS, DSML_V4, DSML_V41, QWEN_XML, GEMMA4)
}
FALLBACK = HERMES_IN_PLAIN_TURNS
"""It serves where a template shows calls in no known way. The most models have seen this format."""


def format_of(markup: Markup) -> ChatFormat:
    return FORMATS[markup.format] if markup.format else FALLBACK
