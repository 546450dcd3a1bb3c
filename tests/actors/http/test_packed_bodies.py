"""Bodies with a Content-Encoding."""

import asyncio
import gzip
import json

import pytest
from aiohttp import compression_utils

from tests.actors.gateway.harness import COMPLETIONS, error_of
from tests.actors.http.doorway import KEYS, doorway, read_until
from tests.support.packing import zstd
from tf_actor.actors.http import limits

pytestmark = pytest.mark.asyncio(loop_scope="module")

ZSTD = {"Content-Encoding": "zstd"}


async def test_a_zstd_body_gives_the_same_prompt_as_a_plain_one(server):
    body, prompts = json.dumps({"prompt": "Grüße, world"}).encode(), []
    packer = zstd.ZstdCompressor()  # as a stream, whose frame does not state its size
    for data, headers in (
        (body, {}),
        (zstd.compress(body), ZSTD),
        (packer.compress(body) + packer.flush(), ZSTD),
        (zstd.compress(body[:9]) + zstd.compress(body[9:]), ZSTD),
    ):
        posted = server.post_bytes(COMPLETIONS, data, **headers)
        generation = await server.coordinator.accept()
        await server.coordinator.emit(generation.id, [5], "length")
        assert (await posted).status == 200
        prompts.append(generation.tokens)
    assert prompts == [prompts[0]] * 4


async def test_the_limit_counts_unpacked_bytes_and_a_broken_body_is_a_400(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", limits.MIB)
    body = b'{"prompt": "a"}'.ljust(limits.MIB)
    assert (await server.serve(server.post_bytes(COMPLETIONS, zstd.compress(body), **ZSTD))).status == 200
    await error_of(await server.post_bytes(COMPLETIONS, zstd.compress(body + b" "), **ZSTD), 413)
    error = await error_of(await server.post_bytes(COMPLETIONS, b"not zstd", **ZSTD), 400)
    assert "Content-Encoding" in error["message"]


@pytest.mark.parametrize(
    ("encoding", "pack", "unpacker"),
    [
        ("zstd", zstd.compress, compression_utils.ZSTDDecompressor),
        ("gzip", gzip.compress, compression_utils.ZLibDecompressor),
    ],
)
async def test_the_rest_of_a_refused_body_is_not_unpacked(encoding, pack, unpacker, monkeypatch):
    sizes, unpack = [], unpacker.decompress_sync

    def counted(*arguments, **options):
        data = unpack(*arguments, **options)
        sizes.append(len(data))
        return data

    monkeypatch.setattr(unpacker, "decompress_sync", counted)
    body = pack(bytes(4 * limits.MIB)) * 50
    head = f"POST /tenant HTTP/1.1\r\nHost: a\r\nContent-Encoding: {encoding}\r\nContent-Length: {len(body)}"
    async with doorway(KEYS) as door:
        reader, _ = await door.connect(f"{head}\r\n\r\n".encode() + body)
        assert b"401 Unauthorized" in await read_until(reader, b"}")
        await asyncio.sleep(0.1)
    assert 0 < sum(sizes) < 4 * limits.MIB
