"""Builds the turns that a chat template reads, so that a conversation is the same in every dialect."""

from collections.abc import Sequence

from msgspec import Struct

from tf_actor.actors.gateway import limits
from tf_actor.actors.gateway.dialects.decoding import decode, is_too_deep
from tf_actor.actors.gateway.dialects.images import stand_in
from tf_actor.actors.gateway.dialects.request import InlineImage, Json
from tf_actor.actors.gateway.errors import ApiError, invalid, unsupported

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_IMAGE_TYPES = ("image_url", "input_image", "image")
_ROLES_WITH_IMAGES = ("user", "tool")


class _ImageAddress(Struct, gc=False):
    url: str | None = None
    data: str | None = None


class Part(Struct, gc=False):
    """One part of a message's content, in any dialect."""

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | _ImageAddress | None = None
    source: str | _ImageAddress | None = None


def text_of(content: str | Sequence[Part] | None, path: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return "".join(part_text(part, f"{path}[{index}]") for index, part in enumerate(content))


def part_text(part: Part, path: str) -> str:
    if part.type in _TEXT_TYPES:
        if part.text is None:
            raise invalid(f"{path}.text", "must be a string")
        return part.text
    if part.type == "refusal":
        return part.refusal or ""
    if part.type in _IMAGE_TYPES:
        raise unsupported(path, "is an image, which only a user's message or a tool's result may hold")
    raise unsupported(path, f"must be text: parts of type `{part.type}` are not supported")


def _inline_image(part: Part, path: str) -> InlineImage:
    image = part.image_url or part.source
    if isinstance(image, _ImageAddress) and image.data is not None:
        return InlineImage(image.data, path)
    address = image.url if isinstance(image, _ImageAddress) else image
    if not address or not address.startswith("data:"):
        raise unsupported(path, "must hold a data URL: this server fetches no address")
    header, _, data = address.partition(",")
    if not header.endswith(";base64"):
        raise invalid(path, "must hold a data URL in base64")
    return InlineImage(data, path)


class Turns:
    def __init__(self) -> None:
        self._turns: list[Json] = []
        self._leading_system: list[Json] = []
        self._tool_of_call: dict[str, str] = {}
        self.images: tuple[InlineImage, ...] = ()

    def read(self, role: str, content: str | Sequence[Part] | None, path: str) -> str:
        """The content's text, with a stand-in for each image."""
        if content is None or isinstance(content, str):
            return content or ""
        return "".join(self.read_part(role, part, f"{path}[{index}]") for index, part in enumerate(content))

    def read_part(self, role: str, part: Part, path: str) -> str:
        if part.type not in _IMAGE_TYPES or role not in _ROLES_WITH_IMAGES:
            return part_text(part, path)
        if len(self.images) == limits.MAX_IMAGES:
            raise invalid(path, f"is one image too many: a request may hold {limits.MAX_IMAGES}")
        self.images += (_inline_image(part, path),)
        return stand_in(len(self.images) - 1)

    def add(self, role: str, text: str, name: str | None = None) -> None:
        """Leading system messages become one. Later ones stay in place: moving them would defeat the cache."""
        turn = {"role": "system" if role == "developer" else role, "content": text}
        if name:
            turn["name"] = name
        is_leading = turn["role"] == "system" and not self._turns
        (self._leading_system if is_leading else self._turns).append(turn)

    def add_reasoning(self, reasoning: str) -> None:
        if reasoning:
            self._assistant_turn()["reasoning_content"] = reasoning

    def add_call(self, id: str, name: str, arguments: str | Json | None) -> None:
        self._tool_of_call[id] = name
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": _as_object(arguments)}}
        self._assistant_turn().setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, text: str) -> None:
        self.add("tool", text, self._tool_of_call.get(call_id))
        self._turns[-1]["tool_call_id"] = call_id

    def add_assistant_text(self, text: str) -> None:
        """For a dialect in which one turn is several items: its reasoning, its text and its calls."""
        if self._is_assistants_turn() and not self._turns[-1]["content"]:
            self._turns[-1]["content"] = text
        else:
            self.add("assistant", text)

    def finish(self) -> list[Json]:
        if len(self._leading_system) < 2:
            return self._leading_system + self._turns
        system_prompt = "\n\n".join(turn["content"] for turn in self._leading_system)
        return [{"role": "system", "content": system_prompt}, *self._turns]

    def _is_assistants_turn(self) -> bool:
        return bool(self._turns) and self._turns[-1]["role"] == "assistant"

    def _assistant_turn(self) -> Json:
        if not self._is_assistants_turn():
            self.add("assistant", "")
        return self._turns[-1]


def _as_object(arguments: str | Json | None) -> Json | str:
    """Templates expect an object. A call that was cut short is none, but must not end the conversation."""
    if isinstance(arguments, dict):
        if is_too_deep(arguments):
            raise invalid(
                "messages", f"holds a call whose arguments are nested over {limits.MAX_NESTING} levels deep"
            )
        return arguments
    if not arguments or arguments.isspace():
        return {}
    try:
        decoded = decode(arguments.encode(), Json)
    except ApiError:
        return arguments
    return arguments if is_too_deep(decoded) else decoded
