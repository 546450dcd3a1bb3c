"""The shape of a delta-rule layer, which keeps a matrix for each head in place of keys and values."""

from msgspec import Struct
from msgspec.structs import replace

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.families.formats import FLOAT
from tf_actor.protocol.families.sharding import HeadShares, split_grouped_heads

STRIP = 16
"""A head's matrix is stored and stepped in strips of so many value columns."""
MOST_TAPS, WIDEST_HEAD = 32, 1024


class DeltaHeads(Struct, frozen=True):
    """Consecutive value heads share a head of queries and keys."""

    keys: int
    values: int
    key_width: int
    value_width: int
    taps: int
    """The convolution before the recurrence spans so many positions."""

    @property
    def key_columns(self) -> int:
        return self.keys * self.key_width

    @property
    def value_columns(self) -> int:
        return self.values * self.value_width

    @property
    def channels(self) -> int:
        """The convolution takes the queries, the keys and the values."""
        return 2 * self.key_columns + self.value_columns

    @property
    def inputs(self) -> int:
        """A row has the channels, then each value head's strength of writing, then each one's time step."""
        return self.channels + 2 * self.values

    @property
    def strips(self) -> int:
        return -(-self.value_width // STRIP)

    @property
    def matrix_floats(self) -> int:
        return self.values * self.strips * STRIP * self.key_width

    @property
    def state_bytes(self) -> int:
        """One layer's state is its matrices, then the convolution's latest inputs, all in float32."""
        return (self.matrix_floats + -(-(self.taps - 1) * self.channels // STRIP) * STRIP) * FLOAT

    def split(self, ranks: int) -> HeadShares:
        """Return each rank's value heads and key heads."""
        if ranks > self.values:
            raise OperatorError(
                f"--tp {ranks} is more than the model's {self.values} linear attention heads."
            )
        return split_grouped_heads(self.values, self.keys, ranks)

    def of_rank(self, rank: int, ranks: int) -> "DeltaHeads":
        values, keys = self.split(ranks)[rank]
        return replace(self, keys=len(keys), values=len(values))
