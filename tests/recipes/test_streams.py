import pytest

from tf_actor.protocol.families.registry import describe
from tf_actor.protocol.settings import ModelSettings, SchedulerSettings, Settings
from tf_actor.recipes.setup.devices import Gpu
from tf_actor.recipes.setup.shapes import known_shape
from tf_actor.recipes.setup.streams import room_for_streams

MODEL = ModelSettings(model="meta-llama/Llama-3.1-8B", max_model_len=8192)


@pytest.mark.parametrize(
    ("gibibytes", "rows", "streams"),
    [(80, 2048, 64), (24, 2048, 64), (18, 2048, 16), (80, 100, 64), (None, 2048, 32), (None, 16, 16)],
)
def test_the_workers_make_room_for_as_many_streams_as_memory_can_spare(gibibytes, rows, streams):
    gpus = [Gpu("any", gibibytes << 30, gibibytes << 30, unified=False)] if gibibytes else []
    settings = Settings(model=MODEL, scheduler=SchedulerSettings(max_num_batched_tokens=rows))
    assert room_for_streams(settings, gpus, known_shape(MODEL)[0]) == streams


@pytest.mark.parametrize(("gibibytes", "streams"), [(24, 4), (32, 8), (96, 32), (None, 16)])
def test_large_recurrent_states_leave_room_for_fewer(gibibytes, streams):
    """The shape is Qwen3.6-27B's, in 4 bits."""
    sizes = {"hidden_size": 5120, "intermediate_size": 17_408, "num_hidden_layers": 64, "vocab_size": 248_320}
    heads = {"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48}
    spec = describe({"model_type": "qwen3_5_text", **sizes, **heads})
    gpus = [Gpu("any", gibibytes << 30, gibibytes << 30, unified=False)] if gibibytes else []
    assert room_for_streams(Settings(model=ModelSettings(quantization="int4")), gpus, spec) == streams
