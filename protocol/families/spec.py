"""A model's shape, without torch. Families differ in this data far more than in their code."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct

from tf_actor.protocol.families.deepseek.shape import DeepSeek, Engram
from tf_actor.protocol.families.state import Paged, StateGroup, Windowed
from tf_actor.protocol.families.table_source import TableSource

MAX_VOCABULARY = 1 << 20
MAX_CONTEXT = 1 << 24

INT8_GROUP = 64
MXFP4_GROUP = 32

_DEEPSEEK_WINDOW_SPACING = 64  # a page of its windows is some fifteen times a page of its entries


class Llama3Scaling(Struct, frozen=True, tag=True):
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


class YarnScaling(Struct, frozen=True, tag=True):
    factor: float
    beta_fast: float
    beta_slow: float
    original_context: int
    truncate: bool
    attention_factor: float


class Experts(Struct, frozen=True):
    count: int
    chosen: int
    width: int
    layers: tuple[int, ...]
    among_all: bool = False
    """Whether their weights are a softmax among all experts, and so sum to less than one."""
    biased: bool = False
    clamp: tuple[float, float] | None = None
    """The alpha and limit of gpt-oss's gate."""


class StoredFormat(Struct, frozen=True):
    """How a quantised checkpoint holds its matrices."""

    encoding: Literal["fp8", "mxfp4", "exl3"]
    block: tuple[int, int] | None = None
    """The outputs and inputs that share an FP8 scale. Otherwise a whole output does, or the whole matrix."""
    fp4_experts: bool = False
    bits: tuple[float, float] | None = None
    """EXL3's mean for a weight in the layers, and in the output head. For plans: each matrix states its own."""


class Vision(Struct, frozen=True):
    """An image encoder. It turns a square tile of pixels into `tile_tokens` embeddings.

    That takes `layers + 1` *stages*. A *step* takes one line of patches through one stage.
    """

    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    tile_size: int
    patch_size: int
    merged: int
    """A token is made of a square of patches with this side."""
    norm_eps: float
    image_token: int

    @property
    def side(self) -> int:
        return self.tile_size // self.patch_size

    @property
    def patches(self) -> int:
        return self.side**2

    @property
    def tile_tokens(self) -> int:
        return self.patches // self.merged**2

    @property
    def tile_bytes(self) -> int:
        return 3 * self.tile_size**2

    @property
    def steps(self) -> int:
        return (self.layers + 1) * self.side

    def steps_for(self, tokens: int) -> int:
        """The scheduler knows an encoder only by this and the two methods below, and a tile by its tokens."""
        return self.steps

    def work(self, tokens: int, first_step: int, end_step: int) -> tuple[int, ...]:
        """The amounts that these steps' time is made of. The first stage has no attention, so it counts apart."""
        stages = (end_step - 1) // self.side - first_step // self.side + 1
        first_steps = max(0, min(end_step, self.side) - first_step)
        return 1, stages, first_steps, end_step - first_step - first_steps

    def probes(self) -> list[tuple[int, int, int, bytes]]:
        """The tokens, first step, end step and pixels of the runs that are timed at start-up."""
        side, half = self.side, -(-self.side // 2)
        spans = [(0, 1), (0, side), (side, side + 1), (side, side + half), (side - 1, side + 1)]
        return [
            (self.tile_tokens, first, end, b"" if first else bytes(self.tile_bytes)) for first, end in spans
        ]

    def stages(self, first_step: int, end_step: int) -> Iterator[tuple[int, range]]:
        """Each stage that these steps touch, with its lines."""
        for stage in range(first_step // self.side, -(-end_step // self.side)):
            start = stage * self.side
            yield stage, range(max(first_step - start, 0), min(end_step - start, self.side))


class ModelSpec(Struct, frozen=True):
    family: str
    vocab_size: int
    context: int
    layers: int
    hidden_size: int
    intermediate_size: int
    query_heads: int
    key_heads: int
    head_width: int
    norm_eps: float
    rope_theta: float
    attention_bias: bool
    tied_embeddings: bool
    rope_scaling: Llama3Scaling | YarnScaling | None = None
    unbiased_output: bool = False
    """Whether `attention_bias` leaves out the output's."""
    head_norms: bool = False
    """Whether queries and keys are normalised, head by head."""
    sinks: bool = False
    window: int = 0
    windowed_layers: tuple[int, ...] = ()
    experts: Experts | None = None
    stored_format: StoredFormat | None = None
    unknown_keys: tuple[str, ...] = ()
    """Those of config.json that are neither used nor known to be harmless."""
    vision: Vision | None = None
    deepseek: DeepSeek | None = None

    @property
    def engram(self) -> Engram | None:
        return self.deepseek.engram if self.deepseek else None

    @property
    def reads_inputs(self) -> bool:
        """Whether its rows need inputs from the disk, which the scheduler then has the workers read ahead."""
        return self.engram is not None

    @property
    def depth_shares(self) -> tuple[float, ...]:
        """If layers differ in it: how much a longer context slows each, beside the one that it slows most."""
        costs = self.deepseek.depth_costs(self.query_heads * self.head_width) if self.deepseek else ()
        return tuple(cost / max(costs) for cost in costs) if any(costs) else ()

    @property
    def state_groups(self) -> tuple[StateGroup, ...]:
        """The first keeps all its pages, and so measures a sequence's memory. That holds even if it has a window."""
        if self.deepseek:
            window = max(self.window, self.deepseek.longest_pool)
            recent = Windowed(self.windowed_layers, window, _DEEPSEEK_WINDOW_SPACING)
            return Paged(self.deepseek.sources), recent
        full = tuple(layer for layer in range(self.layers) if layer not in self.windowed_layers)
        if full and self.windowed_layers:
            return Paged(full), Windowed(self.windowed_layers, self.window)
        return (Paged(tuple(range(self.layers))),)

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers


class LocalModel(Struct, frozen=True):
    """A checkpoint on this machine's disk."""

    folder: Path
    spec: ModelSpec
    context: int
    """The most tokens that a sequence may have here."""
    revision: str | None = None
    """Its commit on the hub, if it comes from there."""
    tables: TableSource | None = None
    """Of its Engram layers, if they are not in `folder`."""
    stand_in: dict[str, bytes] | None = None
    """If its weights are random: the files of `folder`, by name."""


def read_model_spec(folder: Path) -> ModelSpec:
    from tf_actor.protocol.families.reading import read_config  # which imports this module

    return read_config(folder / "config.json")
