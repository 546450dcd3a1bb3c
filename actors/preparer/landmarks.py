"""The places at which later prompts are likely to leave a conversation's, found for any template.

They only say where snapshots of recurrent state are kept, so a wrong one costs a cache hit and nothing more.
"""

import re
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from tf_actor.actors.chat.content import keeping_images
from tf_actor.actors.chat.formats.record import Template
from tf_actor.actors.chat.request import Conversation, Json
from tf_actor.actors.http.errors import ApiError
from tf_actor.protocol.messages.generation import Generation
from tf_actor.protocol.pages import PAGE_TOKENS, unpack_tokens

_ANSWER: Json = {"role": "assistant", "content": "Done."}
_QUESTION: Json = {"role": "user", "content": "And then?"}


def with_landmarks(
    generation: Generation, conversation: Conversation, template: Template, turn_ends: Mapping[int, str]
) -> Generation:
    """`turn_ends` has the tokens that may end a message, with their text."""
    starts = [at for at, token in enumerate(unpack_tokens(generation.tokens), 1) if token in turn_ends]
    if not starts:
        return generation
    rewritten = _rewritten_messages(conversation, template, list(turn_ends.values()))
    return replace(
        generation,
        message_starts=tuple({start // PAGE_TOKENS: start for start in starts}.values()),
        rewritten_from=starts[-rewritten] if 1 < rewritten <= len(starts) else None,
    )


def _rewritten_messages(conversation: Conversation, template: Template, turn_ends: Sequence[str]) -> int:
    """Return how many of the last, with the generation prompt, change once the user speaks again.

    Many templates then drop the reasoning of every reply since the user last spoke.
    """
    now = keeping_images(conversation, [False] * len(conversation.images))
    following = [_QUESTION] if now.messages[-1].get("role") == "assistant" else [_ANSWER, _QUESTION]
    later = replace(now, messages=[*now.messages, *following], ending="new_turn")
    try:
        old, new = (
            re.split("|".join(map(re.escape, turn_ends)), template.render(each)) for each in (now, later)
        )
    except ApiError:
        return 0
    changed = (index for index, (one, other) in enumerate(zip(old, new, strict=False)) if one != other)
    return len(old) - next(changed, len(old))
