"""What a request gets for the fields that it leaves out, and what the template decides for it."""

import pytest
from msgspec.structs import replace

from tests.actors.gateway.conversations import (
    BODIES,
    HERMES_TEMPLATE,
    LAST_SYSTEM_TEMPLATE,
    LLAMA_TEMPLATE,
    MARKERS,
    PARTS_TEMPLATE,
    prepare,
    prompt_text,
    tokens,
)
from tests.actors.gateway.harness import HELLO
from tf_actor.actors.preparer.preparer import Preparer
from tf_actor.protocol.pages import unpack_tokens

ANY_DIALECT = {"messages": HELLO, "input": HELLO}
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>\n{% endfor %}"
FIRST_ADDED = 263


@pytest.mark.parametrize("dialect", [*BODIES, "completions"])
def test_the_checkpoints_sampling_fills_what_a_request_leaves_out(tiny, dialect):
    preparer = Preparer(replace(tiny(CHATML), sampling_defaults={"temperature": 0.7, "top_k": 1}))

    def sampling(**fields):
        body = {"prompt": "a"} if dialect == "completions" else ANY_DIALECT
        chosen = prepare(preparer, dialect, body | fields).generation.sampling
        return chosen.temperature, chosen.top_k, chosen.top_p

    assert sampling() == sampling(temperature=None) == (0.7, 1, 1)
    assert sampling(temperature=1, top_k=-1, top_p=0.5) == (1, 0, 0.5)


@pytest.mark.parametrize("dialect", BODIES)
def test_a_reply_without_a_limit_gets_the_servers(tiny, dialect):
    preparer = Preparer(replace(tiny(CHATML), default_max_tokens=100))
    room = 2048 - len(tokens(preparer, dialect, ANY_DIALECT))

    def limit(**fields):
        prepared = prepare(preparer, dialect, ANY_DIALECT | fields)
        return prepared.generation.max_tokens, prepared.options.is_limited_by_context

    assert limit() == limit(max_tokens=-1) == (100, False)
    assert limit(max_tokens=200) == limit(min_tokens=200) == (200, False)
    assert (limit(max_tokens=room), limit(max_tokens=room + 1)) == ((room, False), (room, True))


def test_a_seed_of_minus_one_is_random(preparer):
    prepared = [prepare(preparer, "chat", {"messages": HELLO, "seed": -1}) for _ in range(3)]
    assert len({each.generation.sampling.seed for each in prepared}) == 3
    assert not prepared[0].options.is_seeded


@pytest.mark.parametrize("prompts", [[[1, 2], [3, 4]], ["One", "Two words", "Three"]])
def test_several_prompts_are_the_single_requests(preparer, prompts):
    def prepared(prompt):
        return prepare(preparer, "completions", {"prompt": prompt, "seed": 3, "echo": True, "n": 2})

    together = prepared(prompts)
    assert [replace(together, further=()), *together.further] == [*map(prepared, prompts)]


def test_the_templates_end_of_turn_stops_a_chat_only(tiny):
    preparer = Preparer(tiny(CHATML, ("<|im_end|>", "<|im_start|>")))
    assert prepare(preparer, "chat", ANY_DIALECT).generation.sampling.stop_tokens == (2, FIRST_ADDED)
    assert prepare(preparer, "chat", ANY_DIALECT | {"ignore_eos": True}).generation.sampling.stop_tokens == ()
    assert prepare(preparer, "completions", {"prompt": "a"}).generation.sampling.stop_tokens == (2,)


def test_an_end_of_turn_that_is_no_token_stops_as_text(tiny):
    assert prepare(Preparer(tiny(CHATML)), "chat", ANY_DIALECT).options.turn_ends == ("<|im_end|>",)


def test_a_template_prints_the_requests_date(tiny):
    preparer = Preparer(tiny("{{ strftime_now('%d %b %Y') if strftime_now is defined }}"))
    generation = prepare(preparer, "chat", ANY_DIALECT, date="2031-02-03T23:59:59").generation
    assert [*unpack_tokens(generation.tokens)] == tokens(preparer, "completions", {"prompt": "03 Feb 2031"})[
        1:
    ]


@pytest.mark.parametrize("template", [HERMES_TEMPLATE, LAST_SYSTEM_TEMPLATE])
@pytest.mark.parametrize("thinks", [None, True, False])
@pytest.mark.parametrize(
    ("begun", "markers", "state"),
    [
        ("<think>", [0], "open"),
        ("<think>\nSo </s>", [0], "continued"),
        ("<think>\n</think>\nYes", [0, 1], "none"),
    ],
)
def test_a_reply_may_begin_with_a_thought(tiny, template, thinks, begun, markers, state):
    preparer = Preparer(tiny(template, MARKERS))
    body = {
        "messages": [*HELLO, {"role": "assistant", "content": begun, "prefix": True}],
        "chat_template_kwargs": {"enable_thinking": thinks},
    }
    for dialect in "chat", "messages":
        ids = tokens(preparer, dialect, body)
        assert [token - FIRST_ADDED for token in ids if token >= FIRST_ADDED] == markers
        assert ids.count(2) == 1 and prompt_text(preparer, dialect, body).endswith(begun)
        assert prepare(preparer, dialect, body).options.markup.reasoning == state


def test_a_template_that_takes_parts_gets_them_and_its_own_kind_of_thought(tiny):
    preparer = Preparer(tiny(PARTS_TEMPLATE, ("[THINK]", "[/THINK]")))
    question = {"role": "user", "content": [{"type": "text", "text": text} for text in ("One", "Two")]}
    for answer in {"content": "Yes", "reasoning_content": "Hm"}, {"content": "[THINK]Hm[/THINK]Yes"}:
        body = {"messages": [question, {"role": "assistant"} | answer, *HELLO]}
        assert "OneTwo</s><s>assistant [THINK]Hm[/THINK]Yes" in prompt_text(preparer, "chat", body)
        assert FIRST_ADDED in tokens(preparer, "chat", body)
    assert prepare(preparer, "chat", body).options.markup.thought_markers == ("[THINK]", "[/THINK]")


def test_a_schema_that_the_template_cannot_restate_is_shown_as_json(tiny):
    restating = (
        "{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() %}"
        "{{ ' ' + p.type }}{% endfor %}{% endfor %}"
    )
    tool = {"name": "f", "parameters": {"properties": {"a": {"type": ["string", "null"]}}}}
    text = prompt_text(
        Preparer(tiny(restating + HERMES_TEMPLATE)), "chat", {"messages": HELLO, "tools": [tool]}
    )
    assert 'this JSON schema: {\\"properties\\": {\\"a\\": {\\"type\\": [\\"string\\", \\"null\\"]' in text


def test_the_parser_is_told_of_a_replys_schema(tiny):
    preparer, body = Preparer(tiny(LLAMA_TEMPLATE)), BODIES["chat"]
    with_schema = body | {"response_format": {"type": "json_object"}}
    markups = [prepare(preparer, "chat", each).options.markup for each in (body, with_schema)]
    assert [markup.has_reply_schema for markup in markups] == [False, True]
