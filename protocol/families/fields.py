"""What the parts of a config share."""

from typing import Annotated

from msgspec import Meta

Count = Annotated[int, Meta(ge=1, le=1 << 53)]
Amount = Annotated[float, Meta(gt=0)]
Epsilon = Annotated[float, Meta(ge=0, le=1)]
LayerCount = Annotated[int, Meta(ge=1, le=4096)]
ExpertCount = Annotated[int, Meta(ge=1, le=4096)]


def require(key: str, found: object, *supported: object) -> None:
    if found not in supported:
        raise ValueError(f"{key} = {found!r} is not supported")
