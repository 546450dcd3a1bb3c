"""Builds the turns that a chat template reads, so that a conversation is the same in every dialect."""

import json
import re
from collections.abc import Iterable
from itertools import pairwise

import msgspec
from msgspec.structs import replace

from tf_actor.actors.chat.content import BREAK, IMAGE
from tf_actor.actors.chat.history.results import with_results_in_place
from tf_actor.actors.chat.images import IMAGE_NOTE
from tf_actor.actors.chat.request import Conversation, InlineImage, Json, Tool
from tf_actor.actors.dialects.decoding import decode, is_too_deep
from tf_actor.actors.dialects.parts import Line, Piece, ToolOffer, VideoNote, read_content, string_in
from tf_actor.actors.dialects.tools import parse_tools, within_limit
from tf_actor.actors.http import limits
from tf_actor.actors.http.errors import ApiError, invalid, unsupported

# One agent opens its system prompt with this line, which differs in each request and would defeat the cache.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:(?: *\w+=[^;\s]*;?)*\s*", re.MULTILINE)
# In chat a tool's result may hold only text, so another agent sends its images in a user's turn that opens so.
_TOOLS_IMAGES = re.compile(r"Attached \S+ from tool result")


class Turns:
    """Until `finish`, a turn's content is a list of pieces."""

    def __init__(self, tools: tuple[Tool, ...] = ()) -> None:
        self._turns: list[Json] = []
        self._tools = {tool.name: tool for tool in tools}
        self._has_answered = False

    def add_message(self, role: str, content: object, path: str, name: str | None = None) -> None:
        """Calls, results and reasoning may come as blocks: proxies pass Anthropic's on in other dialects too."""
        if role == "assistant":
            self.add(role, [], name)
        blocks = content if isinstance(content, list) else [content]
        before = len(self._turns), len(self._tools)
        pieces = [
            piece
            for index, block in enumerate(blocks)
            for piece in self._read_block(role, block, f"{path}[{index}]")
        ]
        if role == "assistant":
            self._turns[-1]["content"] = pieces
        elif pieces or (len(self._turns), len(self._tools)) == before:
            self.add(role, pieces, name)

    def add(self, role: str, pieces: Iterable[Piece], name: str | None = None) -> None:
        turn: Json = {"role": "system" if role == "developer" else role, "content": [*pieces]}
        if name:
            turn["name"] = name
        if turn["role"] == "system" and any(turn["content"]):
            turn["content"] = [*filter(None, map(_without_billing_line, turn["content"]))]
            if not turn["content"]:
                return
        self._turns.append(turn)
        self._has_answered |= role == "assistant"

    def add_tools(self, entries: object, path: str) -> list[Piece]:
        """Return the offers to show in their place. Before the model has spoken, the tools just join the list."""
        offers: list[Piece] = []
        defers = self._has_answered and bool(self._tools)
        for tool in parse_tools(msgspec.Raw(msgspec.json.encode(entries)), path, skip_hosted=True):
            known = self._tools.get(tool.name)
            self._tools[tool.name] = replace(
                tool, is_deferred=defers and (known is None or known.is_deferred)
            )
            offers += [ToolOffer(tool.name)] * self._has_answered
        within_limit(self._tools.values(), path)
        return offers

    def add_reasoning(self, pieces: Iterable[Piece]) -> None:
        if texts := [piece for piece in pieces if piece and isinstance(piece, str)]:
            turn = self._assistant_turn()
            turn["reasoning_content"] = "\n".join(filter(None, [turn.get("reasoning_content"), *texts]))

    def add_call(self, id: str, name: str, arguments: object) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": _as_object(arguments)}}
        self._assistant_turn().setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, pieces: Iterable[Piece], name: str | None = None) -> None:
        self.add("tool", pieces, name)
        self._turns[-1]["tool_call_id"] = call_id

    def add_to_assistants_turn(self, pieces: Iterable[Piece]) -> None:
        """In some dialects one turn is several items: its reasoning, its text and its calls."""
        self._assistant_turn()["content"] += pieces

    def finish(self, template_options: Json) -> Conversation:
        turns = with_results_in_place(_with_one_system_prompt([*map(self._with_offers_as_text, self._turns)]))
        newest = _newest_question(turns)
        shown = [[_shown(piece, turn, turn is newest) for piece in turn["content"]] for turn in turns]
        images = tuple(piece for pieces in shown for piece in pieces if isinstance(piece, InlineImage))
        messages = [turn | {"content": _joined(pieces)} for turn, pieces in zip(turns, shown, strict=True)]
        videos = (
            piece.path for piece in (newest["content"] if newest else ()) if isinstance(piece, VideoNote)
        )
        return Conversation(
            messages or [{"role": "user", "content": ""}],
            tuple(self._tools.values()),
            template_options,
            images=images,
            new_video=next(videos, ""),
        )

    def _read_block(self, role: str, block: object, path: str) -> Iterable[Piece]:
        """Return the pieces that belong to the message's own text."""
        fields: Json = block if isinstance(block, dict) else {}
        match role, fields.get("type"):
            case "assistant", "thinking" | "redacted_thinking" | "reasoning":
                self.add_reasoning(read_content(fields.get("thinking") or fields.get("text"), path))
            case "assistant", "tool_use":
                self.add_call(string_in(fields, "id", path), name_in(fields, path), fields.get("input"))
            case "user", "tool_result":
                failure = ["[The call failed.]"] if fields.get("is_error") else []
                pieces = read_content(fields.get("content"), f"{path}.content")
                self.add_result(string_in(fields, "tool_use_id", path), [*failure, *pieces])
            case _, "tool_addition" if isinstance(tool := fields.get("tool"), dict) and "definition" in tool:
                return self.add_tools([tool["definition"]], path)
            case _:
                return read_content(block, path)
        return ()

    def _with_offers_as_text(self, turn: Json) -> Json:
        pieces = (
            Line(self._offer(piece.name)) if isinstance(piece, ToolOffer) else piece
            for piece in turn["content"]
        )
        return turn | {"content": [*pieces]}

    def _offer(self, name: str) -> str:
        note, tool = f"[The tool `{name}` can be called.]", self._tools.get(name)
        if tool is None or not tool.is_deferred:
            return note
        return f"{note}\n{json.dumps(tool.for_template(), ensure_ascii=False)}"

    def _assistant_turn(self) -> Json:
        if not self._turns or self._turns[-1]["role"] != "assistant":
            self.add("assistant", [])
        return self._turns[-1]


def name_in(call: Json, path: str) -> str:
    name = string_in(call, "name", path)
    if not 0 < len(name) <= limits.MAX_LABEL_CHARS:
        raise invalid(f"{path}.name", f"must be a string of 1 to {limits.MAX_LABEL_CHARS} characters")
    return name


def _without_billing_line(piece: Piece) -> Piece:
    return _BILLING_LINE.sub("", piece) if isinstance(piece, str) else piece


def _with_one_system_prompt(turns: list[Json]) -> list[Json]:
    """Leading system messages become one. Later ones stay in place: moving them would defeat the cache."""
    leading = next((index for index, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    if leading < 2:
        return turns
    texts = (_joined(_shown(piece, turn, False) for piece in turn["content"]) for turn in turns[:leading])
    return [{"role": "system", "content": ["\n\n".join(texts)]}, *turns[leading:]]


def _newest_question(turns: list[Json]) -> Json | None:
    """Return the user's last turn, unless the model has gone on from it. A reply's first words do not count as that."""
    for turn in reversed(turns):
        if turn["role"] == "user":
            is_from_tool = "tool_call_id" in turn or _TOOLS_IMAGES.match(_joined(turn["content"][:1]))
            return None if is_from_tool else turn
        if turn["role"] == "assistant" and (turn is not turns[-1] or "tool_calls" in turn):
            break
    return None


def _shown(piece: str | InlineImage, turn: Json, is_newest: bool) -> Piece:
    if isinstance(piece, str):
        return piece
    if is_newest and not piece.base64:
        raise unsupported(piece.path, "must hold an image in a data URL: this server fetches no address")
    can_be_shown = piece.base64 and turn["role"] in ("user", "tool")
    return replace(piece, is_new=is_newest) if can_be_shown else IMAGE_NOTE


def _joined(pieces: Iterable[Piece]) -> str:
    texts = [piece if isinstance(piece, str) else IMAGE for piece in pieces if piece]
    further = (_joint(before, text) + text for before, text in pairwise(texts))
    return "".join([*texts[:1], *further])


def _joint(before: str, after: str) -> str:
    return "\n" if isinstance(before, Line) or isinstance(after, Line) else BREAK


def _as_object(arguments: object) -> object:
    """Templates expect an object. A call that was cut short is none, but must not end the conversation."""
    if is_too_deep(arguments):
        raise invalid(
            "messages", f"holds a call whose arguments are nested over {limits.MAX_NESTING} levels deep"
        )
    if not isinstance(arguments, str):
        return {} if arguments is None else arguments
    if not arguments or arguments.isspace():
        return {}
    try:
        decoded = decode(arguments.encode(), Json)
    except ApiError:
        return arguments
    return arguments if is_too_deep(decoded) else decoded
