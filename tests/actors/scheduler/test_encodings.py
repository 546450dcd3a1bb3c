"""Encoding an image is a task like any other: sliced, overtaken, cancelled, and spared by the cache."""

import gc
import weakref

import pytest

from tests.actors.scheduler.worlds import (
    LAYERS,
    first_token_wait,
    has_solo_tokens,
    longest_gap,
    run_until_ended,
    send,
    slower,
    start_streams,
)
from tf_actor.actors.scheduler.events import Crash
from tf_actor.actors.scheduler.machine import Machine
from tf_actor.actors.simulator.contents import Contents
from tf_actor.actors.simulator.world import World
from tf_actor.protocol.families.vision.declaration import places_for
from tf_actor.protocol.families.vision.native import NativeVision
from tf_actor.protocol.families.vision.tiled import TiledVision
from tf_actor.protocol.messages.generation import Tile
from tf_actor.protocol.messages.to_coordinator import Cancel
from tf_actor.protocol.messages.to_worker import Encode
from tf_actor.protocol.pages import PAGE_TOKENS
from tf_actor.protocol.settings import SchedulerSettings

VISION = TiledVision(12, 768, 3072, 12, tile_size=512, patch_size=16, merged=4, norm_eps=0, image_token=0)
NATIVE = NativeVision(2, 8, 8, 1, 1, 2, 0, 0, frames=2, table_side=48, rope_theta=1, token_limit=512)
BOUND = 0.1


def make_world(contents=True, **settings):
    """A tile takes 1.2 s."""
    machine = Machine(LAYERS, 512, 512 * PAGE_TOKENS, vision=VISION)
    memory = Contents(LAYERS, 1, vision=VISION) if contents else None
    return World(SchedulerSettings(**settings), machine, slower(per_step=0.003), memory)


def show(world, name, shades, max_tokens=3, at=0.0, **options):
    """A prompt with one tile for each byte of `shades`."""
    tiles = tuple(
        Tile(4 + 66 * index, 64, bytes([shade]), bytes([shade]), place=index % 8 * 64)
        for index, shade in enumerate(shades)
    )
    return send(world, name, [1] * (66 * len(shades) + 40), max_tokens, at=at, tiles=tiles, **options)


def tiles_begun(world):
    return b"".join(ran.task.pixels for ran in world.history if isinstance(ran.task, Encode))


def test_streams_keep_the_bound_and_a_text_overtakes():
    world = make_world(contents=False)
    streams = start_streams(world, max_tokens=3000)
    picture, text = show(world, "picture", b"abcd", at=1), send(world, "text", 32, at=1.5)
    run_until_ended(world, picture)
    assert longest_gap(streams) <= BOUND
    assert first_token_wait(text) < 2 * BOUND < 4.8 < first_token_wait(picture)


def test_a_cancel_stops_an_encoding_within_the_bound_and_frees_the_encoder():
    world = make_world()
    cancelled, later = show(world, "cancelled", b"ab"), show(world, "later", b"c", at=0.6)
    world.at(0.5, Cancel("cancelled"))
    world.run()
    assert 0.5 < cancelled.worked_until <= 0.5 + BOUND
    assert tiles_begun(world) == b"ac" and has_solo_tokens(later)


def test_a_tile_under_way_is_finished_before_a_more_urgent_one():
    world = make_world()
    clients = show(world, "first", b"abc"), show(world, "urgent", b"z", at=0.5, priority=-1)
    world.run()
    assert tiles_begun(world) == b"azbc" and all(map(has_solo_tokens, clients))


def test_only_tiles_past_the_cached_prefix_are_encoded():
    world = make_world()
    pictures = [b"abc", b"abc", b"abz"]
    clients = [show(world, f"r{index}", shades, at=10 * index) for index, shades in enumerate(pictures)]
    world.run()
    assert tiles_begun(world) == b"abc" + b"bz"  # the page in which z starts has the end of b
    assert [client.cached for client in clients] == [0, 224, 128] and all(map(has_solo_tokens, clients))


def test_twins_encode_their_image_once():
    world = make_world()
    twins = [show(world, f"twin{index}", b"abc") for index in range(3)]
    world.run()
    assert tiles_begun(world) == b"abc" and all(map(has_solo_tokens, twins))


def test_a_chunk_reads_no_more_tiles_than_a_slot_holds():
    world = make_world(policy="whole")
    client = show(world, "many", b"abcdefghijklmnopq")
    world.run()
    assert tiles_begun(world) == b"abcdefghijklmnopq" and has_solo_tokens(client)


def test_a_crash_in_an_encoding_starts_the_tile_again():
    world = make_world()
    client = show(world, "picture", b"a")
    world.at(0.5, Crash())
    world.run()
    assert tiles_begun(world) == b"aa" and has_solo_tokens(client)


def test_a_request_that_is_cancelled_in_mid_tile_is_not_kept_with_its_pixels():
    world = make_world()
    show(world, "picture", b"ab")
    world.run(until=lambda: world.now > 0.3)
    request = weakref.ref(world.scheduler.requests["picture"])
    world.at(world.now, Cancel("picture"))
    world.run()
    gc.collect()
    assert request() is None


def native_world(contents=True):
    """A step takes 1.5 ms in a picture of 8 tokens, and 33 ms in the largest."""
    machine = Machine(LAYERS, 512, 512 * PAGE_TOKENS, vision=NATIVE)
    memory = Contents(LAYERS, 1, vision=NATIVE) if contents else None
    return World(SchedulerSettings(), machine, slower(per_step=0.001, per_step_token=1 / 16_000), memory)


def show_whole(world, name, lengths, at=0.0, tail=40):
    tiles, position = [], 4
    for length, place in zip(lengths, places_for(lengths, NATIVE.held_tokens), strict=True):
        pixels = bytes(at % 251 for at in range(length, length + NATIVE.bytes_of(length)))
        tiles.append(Tile(position, length, pixels[:1], pixels, place=place))
        position += length + 2
    return send(world, name, [1] * (position + tail), 3, at=at, tiles=tuple(tiles))


def test_slices_shrink_as_a_picture_grows_and_keep_the_bound():
    world = native_world(contents=False)
    streams = start_streams(world, max_tokens=5000)
    run_until_ended(world, show_whole(world, "pictures", [40, 512, 200], at=1))
    assert longest_gap(streams) <= BOUND
    encodings = [ran.task for ran in world.history if isinstance(ran.task, Encode)]
    patches = {40: 0, 200: 0, 512: 0}
    for task in encodings:
        stages = NATIVE.stages(task.rows.count, task.first_step, task.end_step)
        attending = sum(len(rows) for stage, rows in stages if 0 < stage <= NATIVE.layers)
        patches[task.rows.count] = max(patches[task.rows.count], attending)
    assert patches[40] > patches[200] > patches[512] > 0


@pytest.mark.parametrize(("tail", "encoded_again"), [(1, [100]), (40, [])])
def test_a_hit_that_ends_inside_a_picture_encodes_only_that_one_again(tail, encoded_again):
    world, lengths = native_world(), [300, 150, 100]
    clients = [show_whole(world, f"r{index}", lengths, at=60 * index, tail=tail) for index in range(2)]
    world.run()
    begun = [ran.task for ran in world.history if isinstance(ran.task, Encode) and not ran.task.first_step]
    assert [task.rows.count for task in begun] == lengths + encoded_again and all(
        map(has_solo_tokens, clients)
    )
