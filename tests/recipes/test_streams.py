import pytest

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
