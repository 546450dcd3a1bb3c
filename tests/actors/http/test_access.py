import base64

import pytest

from tests.actors.http.doorway import KEYS, bearer, doorway, read_until
from tf_actor.actors.http import limits
from tf_actor.protocol.keys import ApiKey, KeyAttributes, cache_scope_of
from tf_actor.protocol.messages.generation import AMONG_KEYS, AMONG_RELAYED_KEYS

PAGE = "https://chat.example.com"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-sdk"}


def basic(password):
    return {"Authorization": "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()}


async def code_of(response):
    return response.status, (await response.json())["error"]["code"]


@pytest.mark.parametrize(
    "headers",
    [
        bearer("bo"),
        {"Authorization": f"bearer   {KEYS['bo']}"},
        {"x-api-key": KEYS["bo"]},
        {"x-api-key": KEYS["bo"], "Authorization": "Bearer placeholder"},
        {"x-api-key": "placeholder", **bearer("bo")},
    ],
)
async def test_a_key_names_its_tenant_in_either_header(headers):
    async with doorway(KEYS) as door:
        assert await (await door.ask("/tenant", headers)).json() == ["bo", cache_scope_of(KEYS["bo"])]


async def test_priority_counts_among_keys_only_for_a_key_that_may():
    async with doorway(KEYS | {"ana": ApiKey(KEYS["ana"], KeyAttributes(priority=True))}) as door:
        levels = [await (await door.ask("/priority", bearer(name))).json() for name in KEYS]
    assert levels == [AMONG_KEYS, AMONG_RELAYED_KEYS]


async def test_one_key_cannot_take_every_open_request(monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_REQUESTS", 32)
    async with doorway(KEYS) as door:
        responses = [await door.http.get("/stream", headers=bearer(name)) for name in ["ana"] * 32 + ["bo"]]
        door.release.set()
        assert [response.status for response in responses] == [200] * 31 + [429, 200]
        for response in responses:
            await response.read()


async def test_keys_share_a_cache_only_if_the_operator_says_so():
    async with doorway(KEYS, share_prefix_cache=True) as door:
        tenants = [await (await door.ask("/tenant", bearer(name))).json() for name in KEYS]
    assert tenants == [["ana", ""], ["bo", ""]]


@pytest.mark.parametrize("keys", [KEYS, None])
@pytest.mark.parametrize("shares", [False, True])
async def test_open_webui_names_the_end_user_in_either_header(keys, shares):
    claims = base64.urlsafe_b64encode(b'{"sub": "u2", "exp": 1}').decode().rstrip("=")
    sent = {}, {"x-openwebui-user-id": "u1"}, {"X-OpenWebUI-User-Jwt": f"head.{claims}.signature"}
    async with doorway(keys, share_prefix_cache=shares) as door:
        users = [await (await door.ask("/user", bearer("bo") | each)).json() for each in sent]
    assert users == [[user, not shares] for user in ("", "u1", "u2")]


async def test_a_users_id_may_be_any_bytes_but_not_too_many():
    async with doorway() as door:
        reader, _ = await door.connect(
            b"GET /user HTTP/1.1\r\nHost: localhost\r\nX-OpenWebUI-User-Id: Jos\xe9\r\n\r\n"
        )
        assert (await read_until(reader, b"true]")).endswith(rb'["Jos\\xe9", true]')
        for headers in {"X-OpenWebUI-User-Id": "u" * 1025}, {"X-OpenWebUI-User-Jwt": "a.b.c"}:
            assert (await door.ask("/user", headers)).status == 400


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Authorization": "Bearer"},
        {"Authorization": KEYS["ana"]},
        {"Authorization": f"Bearer {KEYS['ana'][:-1]}"},
        {"Authorization": f"Bearer {KEYS['ana']}0"},
        {"x-api-key": KEYS["ana"].upper()},
        {"x-api-key": "clé"},
        basic(KEYS["ana"]),
    ],
)
async def test_anything_else_gets_401_that_repeats_no_key(headers):
    async with doorway(KEYS) as door:
        response = await door.ask("/tenant", headers)
        assert await code_of(response) == (401, "invalid_api_key")
        assert response.headers["WWW-Authenticate"] == "Bearer"
        assert "0123456789" not in await response.text()


async def test_a_key_that_is_not_text_gets_401():
    async with doorway(KEYS) as door:
        reader, _ = await door.connect(b"GET /tenant HTTP/1.1\r\nHost: a\r\nx-api-key: \xff\xfe\r\n\r\n")
        assert await read_until(reader, b"\r\n") == b"HTTP/1.1 401 Unauthorized\r\n"


async def test_only_health_and_metrics_answer_without_a_key():
    closed = ["/v1/models", "/tokenize", "/dashboard", "/dashboard/state", "/health/", "/metrics/x", "/none"]
    async with doorway(KEYS) as door:
        statuses = {path: (await door.ask(path)).status for path in ["/health", "/metrics", *closed]}
    assert statuses == {"/health": 503, "/metrics": 200} | dict.fromkeys(closed, 401)


async def test_messages_clients_get_401_in_their_own_shape():
    async with doorway(KEYS) as door:
        body = await (await door.ask("/v1/messages", method="POST")).json()
    assert (body["type"], body["error"]["type"]) == ("error", "authentication_error")


async def test_a_browser_opens_the_dashboard_with_a_key_as_its_password():
    async with doorway(KEYS) as door:
        assert (await door.ask("/dashboard")).headers["WWW-Authenticate"] == 'Basic realm="tf-actor"'
        attempts = basic(KEYS["bo"]), bearer("bo"), basic("wrong"), {"Authorization": "Basic a"}
        assert [(await door.ask("/dashboard/state", each)).status for each in attempts] == [
            200,
            200,
            401,
            401,
        ]
        assert (await door.ask("/dashboards", basic(KEYS["bo"]))).status == 401


async def test_without_keys_only_known_hosts_are_served():
    own = ["localhost:1", "LOCALHOST.", "127.0.0.1", "[::1]:8000", "192.0.2.1:80", "llm.example.com:443"]
    foreign = ["example.com", "localhost.example.com", "127.0.0.1.example.com:80", "localhost:x", "[::1"]
    async with doorway(allowed_hosts=("LLM.example.com",)) as door:
        statuses = {host: (await door.ask("/tenant", {"Host": host})).status for host in own + foreign}
        assert statuses == dict.fromkeys(own, 200) | dict.fromkeys(foreign, 403)
        assert await code_of(await door.ask("/metrics", {"Host": "example.com"})) == (403, "foreign_host")
        assert (await door.ask("/health", {"Host": "example.com"})).status == 503


@pytest.mark.parametrize(("keys", "hosts"), [(KEYS, ()), (None, ("*",))])
async def test_a_key_or_a_star_lets_any_host_in(keys, hosts):
    async with doorway(keys, allowed_hosts=hosts) as door:
        assert (await door.ask("/tenant", {"Host": "example.com", **bearer("bo")})).status == 200


async def test_without_keys_only_the_servers_own_pages_are_served():
    async with doorway() as door:
        assert (await door.ask("/tenant", {"Origin": f"http://127.0.0.1:{door.port}"}, "POST")).status == 200
        for origin in (PAGE, "null", "", "http://127.0.0.1:1"):
            response = await door.ask("/tenant", {"Origin": origin}, "POST")
            assert await code_of(response) == (403, "foreign_origin")


@pytest.mark.parametrize("origins", [(), ("https://other.example.com",)])
async def test_cors_is_off_for_an_origin_that_is_not_named(origins):
    async with doorway(KEYS, allowed_origins=origins) as door:
        preflight = await door.ask("/tenant", {"Origin": PAGE, **PREFLIGHT}, "OPTIONS")
        served = await door.ask("/tenant", {"Origin": PAGE, **bearer("bo")})
    assert (preflight.status, served.status) == (403, 200)
    assert "Access-Control-Allow-Origin" not in {*preflight.headers, *served.headers}


@pytest.mark.parametrize("keys", [KEYS, None])
@pytest.mark.parametrize(("allowed", "answer"), [(f"{PAGE.upper()}/", PAGE), ("*", "*")])
async def test_an_allowed_origin_can_read_preflights_streams_and_errors(keys, allowed, answer):
    async with doorway(keys, allowed_origins=(allowed,)) as door:
        door.release.set()
        responses = [
            await door.ask("/v1/chat/completions", {"Origin": PAGE, **PREFLIGHT}, "OPTIONS"),
            await door.ask("/stream", {"Origin": PAGE, **bearer("bo")}),
            await door.ask("/none", {"Origin": PAGE}),
        ]
    assert [response.status for response in responses] == [204, 200, 401 if keys else 404]
    assert responses[0].headers["Access-Control-Allow-Headers"] == "authorization,x-sdk"
    for response in responses:
        assert (response.headers["Access-Control-Allow-Origin"], response.headers["Vary"]) == (
            answer,
            "Origin",
        )
