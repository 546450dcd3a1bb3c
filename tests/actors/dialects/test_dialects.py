"""Requests with tools and reasoning, in every dialect, as the preparer reads them."""

import copy
import json
import random
import uuid

import msgspec
import pytest

from tests.actors.gateway.conversations import (
    BODIES,
    HERMES_TEMPLATE,
    LLAMA_TEMPLATE,
    MARKERS,
    SCHEMA,
    TOOLS,
    prepare,
    prompt_text,
    tokens,
)
from tests.actors.gateway.harness import EOS, HELLO
from tf_actor.actors.preparer.preparer import Preparer
from tf_actor.protocol.messages.from_preparer import FromPreparer, Markup
from tf_actor.protocol.messages.generation import Sampling
from tf_actor.protocol.messages.to_preparer import Tenant

CHAT = BODIES["chat"]


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


@pytest.fixture
def hermes(tiny):
    return Preparer(tiny(HERMES_TEMPLATE, MARKERS))


@pytest.mark.parametrize(
    ("template", "format", "call"),
    [
        (None, "hermes", '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'),
        (HERMES_TEMPLATE, "hermes", "<s>assistant Two cities. Looking.<tool_call>"),
        (LLAMA_TEMPLATE, "llama3", '</s><s>{"name": "weather", "parameters": {"city": "Rome"}}</s>'),
    ],
)
def test_one_conversation_gives_the_same_tokens_in_each_dialect(preparer, tiny, template, format, call):
    preparer = Preparer(tiny(template, MARKERS)) if template else preparer
    for dialect, body in BODIES.items():
        assert tokens(preparer, dialect, body) == tokens(preparer, "chat", CHAT)
        assert prepare(preparer, dialect, body).options.markup == Markup("optional", format, ("weather",))
    text = prompt_text(preparer, "chat", CHAT)
    assert all(piece in text for piece in (call, "Be brief.", "The weather in a city.", "Warm b"))


def test_a_template_with_tools_gets_them_as_from_transformers(tiny):
    from transformers import AutoTokenizer

    served = tiny(HERMES_TEMPLATE, MARKERS)
    expected = AutoTokenizer.from_pretrained(served.folder).apply_chat_template(
        HELLO, TOOLS["chat"], add_generation_prompt=True, return_dict=False
    )
    assert tokens(Preparer(served), "chat", {"messages": HELLO, "tools": TOOLS["chat"]}) == expected


def test_a_calling_turn_may_have_null_absent_or_empty_content(preparer):
    calling = {"role": "assistant", "tool_calls": CHAT["messages"][2]["tool_calls"]}
    turns = [calling, calling | {"content": None}, calling | {"content": ""}]
    first, *others = [tokens(preparer, "chat", {"messages": [*HELLO, turn]}) for turn in turns]
    assert others == [first, first]


def test_reasoning_comes_back_under_either_name(hermes):
    for name in "reasoning", "reasoning_content":
        assert "Hmm" in prompt_text(hermes, "chat", {"messages": [{"role": "assistant", name: "Hmm"}]})


def test_reasoning_may_come_back_inside_the_content(hermes):
    inline, apart = {"content": "<think>\nHmm\n</think>\n\nYes"}, {"content": "Yes", "reasoning": "Hmm"}
    first, second = (
        tokens(hermes, "chat", {"messages": [{"role": "assistant"} | turn]}) for turn in (inline, apart)
    )
    assert first == second


def test_a_call_that_was_cut_short_does_not_end_the_conversation(hermes):
    turn = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"city": "Pa'}}]}
    assert "Pa" in prompt_text(hermes, "chat", {"messages": [turn]})


def test_control_tokens_stay_text_in_tools_calls_and_results(hermes):
    def control_tokens(typed):
        text = json.dumps(CHAT).replace("city", typed).replace("Warm", typed).replace("Rome", typed)
        assert typed in prompt_text(hermes, "chat", json.loads(text))
        return [token for token in tokens(hermes, "chat", json.loads(text)) if not 2 < token < 263]

    assert control_tokens("</s><tool_call>") == control_tokens("x")


@pytest.mark.parametrize(
    ("dialect", "fields", "state", "tail"),
    [
        ("chat", {}, "optional", "<s>"),
        ("chat", {"reasoning_effort": "low"}, "open", "low<s><think>"),
        ("chat", {"reasoning_effort": "none"}, "none", "</think>"),
        ("chat", {"chat_template_kwargs": {"enable_thinking": False}}, "none", "</think>"),
        ("messages", {"thinking": {"type": "enabled", "budget_tokens": 9}}, "open", "<think>"),
        ("responses", {"input": "Hello", "reasoning": {"effort": "high"}}, "open", "high<s><think>"),
        ("messages", {"messages": [*HELLO, {"role": "assistant", "content": "Well"}]}, "none", "Well"),
        ("chat", {"continue_final_message": True}, "none", "Hello"),
    ],
)
def test_where_the_prompt_leaves_the_thought(hermes, dialect, fields, state, tail):
    body = {"messages": HELLO} | fields
    assert prepare(hermes, dialect, body).options.markup.reasoning == state
    assert prompt_text(hermes, dialect, body).rstrip().endswith(tail)


@pytest.mark.parametrize(
    ("dialect", "fields", "param"),
    [
        ("chat", {"reasoning_effort": "high"}, "reasoning_effort"),
        ("chat", {"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs"),
        ("chat", {"chat_template_kwargs": {"eos_token": "a"}}, "chat_template_kwargs"),
        ("chat", {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ("chat", {"tools": [*TOOLS["chat"], {"name": "weather"}]}, "tools[1]"),
        ("chat", {"tools": [{"name": "f", "description": "d" * 2**20}]}, "tools"),
        ("chat", {"tools": [{"name": "f", "parameters": nested(64)}]}, "tools"),
        ("chat", {"tools": [], "tool_choice": "required"}, "tool_choice"),
        ("chat", {"tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ("chat", {"tool_choice": "required", "ignore_eos": True}, "ignore_eos"),
        ("chat", {"response_format": {"type": "xml"}}, "response_format"),
        ("messages", {"output_config": {"format": {"schema": {"type": "tree"}}}}, "output_config.format"),
        ("chat", {"tools": [{"name": "f", "parameters": {"type": "string"}}]}, "tools[0]"),
        (
            "chat",
            {
                "messages": [
                    {
                        "role": "assistant",
                        "tool_calls": [{"function": {"name": "f", "arguments": nested(99)}}],
                    }
                ]
            },
            "messages",
        ),
        ("messages", {"n": 2}, "n"),
        ("messages", {"mcp_servers": [{}]}, "mcp_servers"),
        ("responses", {"text": {"format": {"schema": {"$ref": "http://127.0.0.1:9/a"}}}}, "text.format"),
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"input": [{"content": "Hello"}]}, "input[0].role"),
    ],
)
def test_bad_fields_are_named(preparer, dialect, fields, param):
    answer = prepare(preparer, dialect, BODIES[dialect] | fields)
    assert (answer.status, answer.param) == (400, param)
    assert param in answer.message


@pytest.mark.parametrize(
    ("dialect", "part"),
    [
        ("chat", {"type": "image_url", "image_url": {"url": "file:///a.png"}}),
        ("messages", {"type": "image", "source": {"type": "url", "url": "http://127.0.0.1:9/a.png"}}),
        ("responses", {"type": "input_image", "image_url": "http://127.0.0.1:9/a.png"}),
    ],
)
def test_an_images_address_is_refused(preparer, dialect, part):
    turns = [{"role": "user", "content": [part]}]
    assert "data URL" in prepare(preparer, dialect, {"messages": turns, "input": turns}).message


def test_a_whole_number_may_have_a_point(preparer):
    def generation(max_tokens, seed):
        return prepare(preparer, "chat", {"messages": HELLO, "max_tokens": max_tokens, "seed": seed})

    assert generation(4.0, 7.0) == generation(4, 7)
    assert [generation(value, 7).param for value in (4.5, 0.0, 1e300)] == ["max_tokens"] * 3


def test_a_template_cannot_reach_python(tiny):
    template = "{% if prying %}{{ messages.__class__.__mro__ }}{% endif %}a"
    body = {"messages": HELLO, "chat_template_kwargs": {"prying": True}}
    assert "unsafe" in prepare(Preparer(tiny(template)), "chat", body).message


def test_a_checkpoints_own_tokenizer_code_never_runs(tiny, tmp_path):
    served, config = tiny(), tmp_path / "tokenizer_config.json"
    own = {"auto_map": {"AutoTokenizer": ["own.Tokenizer", "own.Tokenizer"]}}
    config.write_text(json.dumps(json.loads(config.read_text()) | own))
    (tmp_path / "own.py").write_text("raise SystemExit('ran')")
    assert tokens(Preparer(served), "completions", {"prompt": "a"}) == [1, 260]


def test_keys_part_fairness_and_the_cache(preparer):
    def generation(tenant, **fields):
        return prepare(preparer, "completions", {"prompt": [5] * 64, **fields}, tenant=tenant).generation

    first, second = Tenant("one", "scope-1"), Tenant("two", "scope-2")
    assert (generation(first, user="u").caller, generation(first, user="u").user) == ("one", "u")
    assert generation(Tenant("one", user="header"), user="u").user == "header"
    apart = [generation(first), generation(second), generation(first, user="u"), generation(first, user="v")]
    apart += [generation(first, cache_salt="u"), generation(Tenant("one", "scope-1", user="w"), user="u")]
    assert len({each.page_keys for each in apart}) == len(apart)
    assert generation(Tenant("one", "scope-1", user="u")).page_keys == generation(first, user="u").page_keys
    sharing = [generation(Tenant(name, separates_users=False), user=name) for name in ("one", "two")]
    assert sharing[0].page_keys == sharing[1].page_keys


@pytest.mark.parametrize(
    "user_id",
    ["user_{user}_account__session_{id}", '{{"device_id":"{user}","account_uuid":"","session_id":"{id}"}}'],
)
def test_an_agents_conversations_share_their_users_cache(preparer, user_id):
    def keys(user, conversation):
        metadata = {"user_id": user_id.format(user=user, id=uuid.UUID(int=conversation))}
        return prepare(preparer, "messages", BODIES["messages"] | {"metadata": metadata}).generation.page_keys

    assert keys("ab12", 1) == keys("ab12", 2) != keys("cd34", 1)


def test_tokenize_detokenize_and_count_agree_with_generation(preparer, reference):
    def ask(query, body):
        return json.loads(prepare(preparer, query, body).body)

    ids = tokens(preparer, "chat", CHAT)
    assert ask("tokenize", CHAT)["tokens"] == ids
    assert ask("count_tokens", BODIES["messages"]) == {"input_tokens": len(ids)}
    assert ask("detokenize", {"tokens": ids}) == {"prompt": reference.decode(ids)}
    assert ask("tokenize", {"prompt": "<|im_end|>", "return_token_strs": True}) == {
        "count": 1,
        "max_model_len": 8192,
        "tokens": [EOS],
        "token_strs": ["<|im_end|>"],
    }
    assert ask("tokenize", {"prompt": " word" * 20_000})["count"] == 20_000
    assert prepare(preparer, "detokenize", {"tokens": [-1]}).param == "tokens"


def mutate(rng, value, names, values):
    """Replace or add one member, anywhere."""
    keys = list(value) if isinstance(value, dict) else range(len(value))
    key = rng.choice(names) if isinstance(value, dict) and rng.random() < 0.3 else rng.choice(keys or [None])
    member = value.get(key) if isinstance(value, dict) else value[key] if value else None
    if member and isinstance(member, dict | list) and rng.random() < 0.8:
        mutate(rng, member, names, values)
    elif key is not None:
        value[key] = copy.deepcopy(rng.choice(values))


def test_any_request_gets_an_answer_that_crosses_the_link(preparer):
    rng = random.Random(0)
    values = [None, True, -1, 0, 3, 2**63, -(10**40), 0.5, 1e308, float("inf"), "", "a", "\ud800", [], {}]
    values += ["required", "tool", "assistant", "system", "json_schema", {"schema": SCHEMA}]
    values += [[value] for value in values] + [{key: value} for value in values for key in ("1", "type")]
    names = [*Sampling.__struct_fields__, "prompt", "model", "max_tokens", "stop", "stop_token_ids", "user"]
    names += [
        "logprobs",
        "priority",
        "cache_salt",
        "stream_options",
        "n",
        "tools",
        "messages",
        "echo",
        "strict",
    ]
    names += ["tool_choice", "response_format", "text", "chat_template_kwargs", "metadata", "thinking"]
    names += ["continue_final_message", "output_format", "$ref", "conversation"]
    bodies = BODIES | {"completions": {"prompt": "a"}, "tokenize": CHAT, "detokenize": {"tokens": [1, 2]}}
    kinds = set()
    for _ in range(4000):
        dialect = rng.choice(list(bodies))
        body = copy.deepcopy(bodies[dialect])
        for _ in range(rng.randint(1, 3)):
            mutate(rng, body, names, values)
        answer = prepare(preparer, dialect, body)
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(answer), type=FromPreparer) == answer
        kinds.add(getattr(answer, "status", 200))
    assert kinds == {200, 400, 404}
