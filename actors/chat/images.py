"""Images in a conversation, before anything is decoded."""

import base64
import re
from urllib.parse import unquote_to_bytes

from tf_actor.actors.chat.request import InlineImage, Json

IMAGE_NOTE = "[An image was here. It cannot be shown.]"

_DATA_URL_HEAD = re.compile(r"\s*data:([^,]{0,256}),", re.IGNORECASE)
_BARE_BASE64 = re.compile(r"[\w+/=\s-]{64,}+", re.ASCII)


def image_in(part: Json, path: str) -> InlineImage:
    """It is empty if the part holds an address or a file's id instead."""
    image = part.get("image_url") or part.get("source")
    if not isinstance(image, dict):
        return InlineImage(base64_of(image), path)
    if isinstance(data := image.get("data"), str) and not is_data_url(data):
        return InlineImage(data, path)
    return InlineImage(base64_of(data or image.get("url")), path)


def is_data_url(address: object) -> bool:
    return isinstance(address, str) and bool(_DATA_URL_HEAD.match(address))


def base64_of(address: object) -> str:
    """Return the file in a data URL or in bare base64. Any other address gives nothing, and is never fetched."""
    if not isinstance(address, str):
        return ""
    if not (head := _DATA_URL_HEAD.match(address)):
        return address if _BARE_BASE64.fullmatch(address) else ""
    data = address[head.end() :]
    is_base64 = "base64" in map(str.strip, head[1].lower().split(";"))
    return data if is_base64 else base64.b64encode(unquote_to_bytes(data)).decode()
