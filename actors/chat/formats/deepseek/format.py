"""The records of DeepSeek-V4 and V4.1, which differ in their prompts and the names of their tags."""

from functools import partial
from pathlib import Path

from tf_actor.actors.chat.formats.deepseek.grammar import V4_TAGS, V41_TAGS, Tags, dsml_rules
from tf_actor.actors.chat.formats.deepseek.parser import OPEN, dsml_parser
from tf_actor.actors.chat.formats.record import ChatFormat, Template, budget_between_markers


def _format(name: str, model_type: str, tags: Tags) -> ChatFormat:
    def load_template(folder: Path, added_tokens: dict[str, int]) -> Template:
        """Only now is `deepseek-recipe` imported."""
        from tf_actor.actors.chat.formats.deepseek.template import DeepSeekTemplate

        return DeepSeekTemplate(name, folder, added_tokens)

    return ChatFormat(
        name=name,
        model_type=model_type,
        own_template=load_template,
        parser=dsml_parser,
        grammar=partial(dsml_rules, tags),
        thought_budget=partial(budget_between_markers, call_starts=(OPEN,)),
    )


DSML_V4 = _format("dsml_v4", "deepseek_v4", V4_TAGS)
DSML_V41 = _format("dsml_v41", "deepseek_v41", V41_TAGS)
