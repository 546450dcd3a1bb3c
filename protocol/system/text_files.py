"""Reads the text files that operators write."""

import codecs
from pathlib import Path

from tf_actor.protocol.errors import OperatorError

MAX_BYTES = 1024 * 1024


def read_text(path: Path, kind: str, *, errors: str = "strict", max_bytes: int = MAX_BYTES) -> str:
    """`kind` names what the file should be, as in "a recipe". An OSError is the caller's to explain."""
    with path.open("rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise OperatorError(f"{path} is larger than {kind} may be ({max_bytes:,} bytes).")
    # The first release opened recipes and key files in UTF-16 with a byte order mark, so every release must.
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        raise OperatorError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    if "\0" in text[:2]:  # UTF-16 without the mark would pass for UTF-8 with a NUL beside each letter
        raise OperatorError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text
