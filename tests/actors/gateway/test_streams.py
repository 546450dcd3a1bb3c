"""What a stream's events say, and how they are written."""

import json

import msgspec
import pytest

from tests.actors.gateway.harness import (
    CHAT,
    COMPLETIONS,
    EOS,
    HELLO,
    MESSAGES,
    RESPONSES,
    error_of,
    next_event,
)
from tests.actors.gateway.test_replies import named_events
from tf_actor.actors.http.errors import ApiError
from tf_actor.protocol.messages import relay
from tf_actor.protocol.messages.to_gateway import Accepted, Finished, Progress
from tf_actor.protocol.messages.to_preparer import Tenant
from tf_actor.protocol.pages import pack_tokens

pytestmark = pytest.mark.asyncio(loop_scope="module")

BREAKS = "a\u2028b\u2029c\x85d\x0b\x0c\x1ce"


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, MESSAGES, RESPONSES])
async def test_no_text_breaks_a_line(server, reference, path):
    prompt = (
        {"prompt": "a"} if path == COMPLETIONS else {"messages": HELLO, "input": "a", "instructions": BREAKS}
    )
    posted = server.post(path, **prompt, max_tokens=99, stream=True)
    id = (await server.coordinator.accept()).id
    await server.coordinator.emit(id, reference.encode(BREAKS))
    await server.coordinator.tell(Finished(id, "error", BREAKS))
    text = await (await posted).text()
    assert text.splitlines() == text.split("\n")[:-1]
    assert text.count("\\u2028") >= 2
    *_, failure = (json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {"))
    assert failure.get("response", failure)["error"]["message"] == BREAKS


async def test_text_offsets_count_text_that_is_held_back(server, reference):
    posted = server.post(COMPLETIONS, prompt="a", logprobs=0, stop="stonewall", max_tokens=4)
    [choice] = (await (await server.serve(posted, reference.encode("stone") * 4, "length")).json())["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("stone" * 4, [0, 5, 10, 15])


async def test_both_of_messages_counts_know_of_a_late_cache_hit(server):
    posted = server.post(MESSAGES, messages=HELLO, stream=True)
    generation = await server.coordinator.submission()
    id, length = generation.id, generation.prompt_length
    await server.coordinator.tell(Accepted(id), Progress(id, 0, length, 0))
    response = await posted
    assert "event: ping" in await next_event(response)
    await server.coordinator.tell(Progress(id, length, length, 7))
    await server.coordinator.emit(id, [EOS], "stop")
    start, *_, delta, _ = [event for event in await named_events(response) if event["type"] != "ping"]
    for usage in start["message"]["usage"], delta["usage"]:
        assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (length - 7, 7)


@pytest.mark.parametrize("drawn", [[], [100]])
async def test_a_resumed_message_starts_once_and_keeps_its_counts(server, drawn):
    async def relayed(tail=b"", resume=None):
        header = msgspec.json.encode(relay.Relay("0" * 24, 1, 1, Tenant(), resume)).decode()
        body = json.dumps({"messages": HELLO, "stream": True}).encode() + tail
        posted = server.post_bytes(MESSAGES, body, **{relay.HEADER: header})
        await server.coordinator.emit((await server.coordinator.accept(cached=7)).id, [EOS], "stop")
        response = await posted
        return response.headers[relay.HEADER], {
            event["type"]: event for event in await named_events(response)
        }

    started, _ = await relayed()
    resume = relay.Resume(msgspec.json.decode(started, type=relay.Started), len(drawn), 0)
    _, events = await relayed(pack_tokens(drawn), resume)
    cached = events["message_delta"]["usage"]["cache_read_input_tokens"]
    assert ("message_start" in events, cached) == ((False, None) if drawn else (True, 7))


async def test_the_routers_date_reaches_the_preparer(server, monkeypatch):
    async def refuse(order, body):
        raise ApiError(400, order.date)

    monkeypatch.setattr(server.gateway._routes.model.preparers, "prepare", refuse)
    header = msgspec.json.encode(relay.Relay("0" * 24, 1, 1, Tenant(), date="2020-02-29T23:59:59")).decode()
    error = await error_of(await server.post_bytes(CHAT, b"{}", **{relay.HEADER: header}), 400)
    assert error["message"] == "2020-02-29T23:59:59"
