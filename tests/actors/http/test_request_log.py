import logging
import re

import pytest

from tests.actors.http.doorway import KEYS, bearer, doorway, eventually, read_to_end, read_until


@pytest.fixture
def lines(caplog):
    """What has been logged, with each duration as N."""
    caplog.set_level(logging.INFO)
    return lambda: [re.sub(r"_ms=\d+", "_ms=N", message) for message in caplog.messages]


async def test_a_request_leaves_one_line_when_it_ends(lines):
    async with doorway(KEYS) as door:
        door.release.set()
        await door.ask(f"/stream?key={KEYS['bo']}", bearer("ana"))
    assert lines() == [
        "request method=GET path=/stream status=200 outcome=stop id=cmpl-1 key=ana client=127.0.0.1 "
        "prompt_tokens=40 cached_tokens=32 completion_tokens=1 first_token_ms=N total_ms=N"
    ]


async def test_a_hang_up_is_logged_with_what_was_generated(lines):
    async with doorway() as door:
        reader, writer = await door.connect(b"GET /stream HTTP/1.1\r\nHost: localhost\r\n\r\n")
        await read_until(reader, b"first")
        writer.close()
        await eventually(lines)
    [line] = lines()
    assert "status=499 outcome=hung_up id=cmpl-1" in line and "completion_tokens=1" in line


async def test_polling_is_logged_only_when_its_key_is_refused(lines):
    async with doorway(KEYS) as door:
        for path in ("/health", "/metrics", "/dashboard/state"):
            await door.ask(path, bearer("ana"))
        await door.ask("/dashboard/state", {"x-api-key": "a-guess"})
    assert lines() == [
        "request method=GET path=/dashboard/state status=401 outcome=invalid_api_key client=127.0.0.1 total_ms=N"
    ]


async def test_a_path_is_escaped_and_cut(lines):
    async with doorway() as door:
        await door.ask("/a%0A%1B%22%20status=200%E2%80%AE")
        await door.ask("/" + "a" * 5000)
    escaped, cut = lines()
    assert r' path="/a\n\u001b\" status=200\u202e" status=404 ' in escaped
    assert f" path=/{'a' * 199} status=404 " in cut


async def test_malformed_http_is_logged_without_its_bytes(lines, caplog):
    async with doorway(KEYS) as door:
        reader, _ = await door.connect(
            f"GET / HTTP/1.1\r\nAuthorization Bearer {KEYS['ana']}\r\n\r\n".encode()
        )
        assert b" 400 " in await read_to_end(reader)
    assert lines() == ["request status=400 outcome=malformed_http client=127.0.0.1"]
    assert KEYS["ana"] not in caplog.text
