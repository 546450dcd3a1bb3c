"""What a tier's storage can do, and the one in host memory."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class DamagedError(OSError):
    def __init__(self) -> None:
        super().__init__(0, "an entry is damaged")


class Store(ABC):
    """One thread writes while another reads. Any method may raise OSError."""

    @abstractmethod
    def put(self, name: bytes, data: Bytes) -> None:
        """It may keep `data` itself."""

    @abstractmethod
    def get(self, name: bytes, size: int) -> Bytes:
        """Return exactly what was put."""

    @abstractmethod
    def drop(self, names: Sequence[bytes]) -> None:
        """They need not be there."""

    @abstractmethod
    def touch(self, name: bytes) -> bool:
        """Note that it was used, for a later life of the workers. Return whether it is there."""

    def name_owners(self, callers: Mapping[bytes, str]) -> None:  # noqa: B027
        """Note whose entries are whose, for the operator."""


class HostStore(Store):
    """It ends with the worker."""

    def __init__(self) -> None:
        self._entries: dict[bytes, Bytes] = {}

    def put(self, name: bytes, data: Bytes) -> None:
        self._entries[name] = data

    def get(self, name: bytes, size: int) -> Bytes:
        if (data := self._entries.get(name)) is None:
            raise FileNotFoundError
        return data

    def drop(self, names: Sequence[bytes]) -> None:
        for name in names:
            self._entries.pop(name, None)

    def touch(self, name: bytes) -> bool:
        return name in self._entries
