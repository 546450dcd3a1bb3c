"""Reasoning that a client sends inside an assistant's content, between the markers that the model wrote."""

import string

from tf_actor.actors.chat.content import as_text
from tf_actor.actors.chat.request import Conversation, Json
from tf_actor.protocol.messages.from_preparer import Reasoning

Markers = tuple[str, str]

_BEFORE_A_MENTION = (" ", "`", "'", '"')


def token_and_label(start: str) -> tuple[str, str]:
    """Parts the marker that opens a thought, which may have a word after its token."""
    token = start.rstrip(string.ascii_letters)
    return token, start.removeprefix(token)


def with_reasoning_apart(turn: Json, markers: Markers) -> Json:
    """A template could not part them itself: markers in a message reach it as text."""
    if (parted := _thought_and_answer(turn, markers)) is None:
        return turn
    thought, answer = parted
    return turn | {"reasoning_content": thought.strip("\n"), "content": answer.lstrip("\n")}


def without_reasoning(turn: Json, markers: Markers) -> Json:
    parted = _thought_and_answer(turn, markers)
    return turn if parted is None else turn | {"content": parted[1]}


def _thought_and_answer(turn: Json, markers: Markers) -> tuple[str, str] | None:
    """Returns None unless the content opens with a thought. An answer may also just speak of the markers."""
    start, end = markers
    if turn["role"] != "assistant" or "reasoning_content" in turn or end not in turn["content"]:
        return None
    thought, _, answer = as_text(turn["content"]).partition(end)
    if thought.lstrip().startswith(start):
        return thought.partition(start)[2], answer
    # The prompt may have opened the thought.
    return None if start in thought or thought.endswith(_BEFORE_A_MENTION) else (thought, answer)


def begun_thought(conversation: Conversation, markers: Markers) -> str:
    """Return the reply's first words, if the client gave them and they open a thought."""
    last = conversation.messages[-1]
    if conversation.ending != "open_turn" or last["role"] != "assistant" or "tool_calls" in last:
        return ""
    if not last["content"] and "reasoning_content" in last:
        return f"{markers[0]}\n{last['reasoning_content']}"
    content = as_text(last["content"]).lstrip()
    return content if content.startswith(markers[0]) else ""


def reasoning_state(conversation: Conversation, prompts_end: str, markers: Markers) -> Reasoning:
    """Some templates open the thought for the model, and some close it to keep the model from thinking."""
    start, end = markers
    if prompts_end.rstrip().endswith(start):
        return "open"
    if (begun := begun_thought(conversation, markers)) and end not in begun:
        return "continued"
    return "none" if prompts_end.rstrip().endswith(end) or conversation.ending == "open_turn" else "optional"
