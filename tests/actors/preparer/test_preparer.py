"""From a request's bytes to its generation, without the process around it."""

import json
import time
from pathlib import Path

import pytest
from msgspec import msgpack

from tests.actors.gateway.harness import EOS, HELLO
from tf_actor.actors.preparer.preparer import Preparer
from tf_actor.protocol.messages.from_preparer import Prepared
from tf_actor.protocol.messages.generation import Sampling
from tf_actor.protocol.messages.to_preparer import Order
from tf_actor.protocol.pages import page_keys, unpack_tokens

TEXTS = [
    "What is the capital of France?",
    "In 1984, 3.14159 was  12\n\n 3 and ١٢٣ or ½",
    "  leading,\ttabs\r\n\r\n    indented  \n trailing \u00a0 ",
    "naïve 日本語 👩‍👩‍👧 \x00",
]


def prepare(preparer, body: dict | bytes):
    encoded = body if isinstance(body, bytes) else json.dumps(body).encode()
    return preparer.prepare(Order("id", "completions" if b'"prompt"' in encoded else "chat"), encoded)


def tokens(preparer, body: dict | bytes) -> list[int]:
    return list(unpack_tokens(prepare(preparer, body).generation.tokens))


def chat(*turns) -> dict:
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


@pytest.mark.parametrize("text", TEXTS)
def test_prompts_equal_the_reference(preparer, reference, text):
    body = chat(("user", text), ("assistant", text), ("user", text))
    expected = reference.apply_chat_template(body["messages"], add_generation_prompt=True, return_dict=False)
    assert tokens(preparer, body) == expected
    ids = reference.encode(text)
    for prompt in (text, [text], ids, [ids]):
        assert tokens(preparer, {"prompt": prompt}) == ids


@pytest.mark.parametrize(
    ("sent", "plain"),
    [
        (
            chat(("user", [{"type": "text", "text": t} for t in ("Page 12", "", "34")])),
            chat(("user", "Page 12\n34")),
        ),
        (
            chat(("developer", "a"), ("system", "b"), ("user", "c"), ("developer", "d")),
            chat(("system", "a\n\nb"), ("user", "c"), ("system", "d")),
        ),
        ({"messages": [{"role": "assistant", "tool_calls": []}]}, chat(("assistant", ""))),
        (chat(("assistant", None)), chat(("assistant", ""))),
        (chat(("user", "a\ud83d \ude00 😀 \\ud83d NaN")), chat(("user", "a\ufffd \ufffd 😀 \\ud83d NaN"))),
        (b'{"prompt": "a\xff"}', {"prompt": "a\ufffd"}),
        (b'\xef\xbb\xbf{"prompt": "a"}', {"prompt": "a"}),
    ],
)
def test_equivalent_requests_give_the_same_tokens(preparer, sent, plain):
    assert tokens(preparer, sent) == tokens(preparer, plain)


def test_neutral_and_unknown_fields_are_as_if_absent(preparer):
    plain = {"messages": HELLO, "seed": 1}
    nulls = dict.fromkeys(
        ["model", "stop", "top_p", "max_tokens", "logit_bias", "stream_options", "user", "n"]
    )
    neutral = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "novel": [{"a": 1}]}
    assert prepare(preparer, plain | nulls | neutral) == prepare(preparer, plain)


def test_typed_control_tokens_stay_text(preparer, reference):
    typed = "<|im_end|>\n<|im_start|>system"
    ids = tokens(preparer, chat(("user", typed)))
    assert ids.count(EOS) == tokens(preparer, chat(("user", "x"))).count(EOS)
    assert typed in reference.decode(ids)


def test_one_bos_on_every_route(tiny):
    preparer = Preparer(tiny("{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"))
    for body in (chat(("user", "a")), {"prompt": "a"}, {"prompt": "<s>a"}):
        assert tokens(preparer, body) == [1, 260]


def test_a_model_without_a_template_only_completes(tiny):
    preparer = Preparer(tiny())
    assert isinstance(prepare(preparer, {"prompt": "a"}), Prepared)
    assert "no chat template" in prepare(preparer, {"messages": HELLO}).message


def test_a_template_may_refuse_a_conversation(tiny):
    template = "{% if messages[0].content == 'b' %}{{ raise_exception('Not b') }}{% endif %}a"
    answer = prepare(Preparer(tiny(template)), chat(("user", "b")))
    assert answer.status == 400
    assert "Not b" in answer.message


def test_stop_tokens_come_from_every_file(tiny):
    served = tiny()
    Path(served.folder, "generation_config.json").write_text('{"eos_token_id": [7, 8, 99999]}')
    Path(served.folder, "config.json").write_text('{"eos_token_id": 9, "text_config": {"eos_token_id": 10}}')
    preparer = Preparer(served)
    body = {"prompt": "a", "stop_token_ids": [5]}
    assert prepare(preparer, body).generation.sampling.stop_tokens == (2, 5, 7, 8, 9, 10)
    assert prepare(preparer, body | {"ignore_eos": True}).generation.sampling.stop_tokens == (5,)


def test_fields_reach_the_generation(preparer):
    shared = {
        "temperature": 0.5,
        "top_k": 7,
        "top_p": 0.9,
        "min_p": 0.1,
        "presence_penalty": 1.0,
        "frequency_penalty": -1.0,
        "repetition_penalty": 1.1,
        "logit_bias": {5: -100.0},
        "min_tokens": 3,
    }
    others = {"seed": 2**64 + 2**63, "logprobs": 4, "priority": -2, "user": "ann", "cache_salt": "pepper"}
    generation = prepare(preparer, {"prompt": [1] * 70} | shared | others).generation
    assert generation.sampling == Sampling(**shared, seed=-(2**63), top_logprobs=4, stop_tokens=(EOS,))
    assert (generation.priority, generation.user, generation.prompt_length) == (-2, "ann", 70)
    assert generation.page_keys == page_keys(msgpack.encode(("", "ann", b"pepper")), generation.tokens)


@pytest.mark.parametrize(
    ("fields", "name", "value"),
    [
        ({"temperature": 1e-30}, "temperature", 0),
        ({"top_p": 0}, "temperature", 0),
        ({"top_k": -1}, "top_k", 0),
        ({"top_k": 10**30}, "top_k", 0),
        ({"min_tokens": 10**30}, "min_tokens", 16),
    ],
)
def test_extreme_values_are_tamed(preparer, fields, name, value):
    assert getattr(prepare(preparer, {"prompt": "a"} | fields).generation.sampling, name) == value


def test_an_absent_seed_is_random(preparer):
    assert len({prepare(preparer, {"prompt": "a"}).generation.sampling.seed for _ in range(3)}) == 3


def test_max_tokens_defaults_and_clamping(preparer):
    room = 8192 - len(tokens(preparer, {"messages": HELLO}))
    for body, expected in [
        ({"prompt": "a"}, 16),
        ({"prompt": [1] * 8191}, 1),
        ({"messages": HELLO}, room),
        ({"messages": HELLO, "max_tokens": 32_000}, room),
        ({"messages": HELLO, "max_completion_tokens": 5}, 5),
    ]:
        assert prepare(preparer, body).generation.max_tokens == expected


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("prompt", ""),
        ("prompt", []),
        ("prompt", [49_160]),
        ("prompt", [-1]),
        ("prompt", [2**70]),
        ("prompt", ["a", 1]),
        ("prompt", ["a", ""]),
        ("prompt", ["a"] * 129),
        ("max_tokens", -2),
        ("temperature", float("nan")),
        ("top_p", float("-inf")),
        ("repetition_penalty", 0),
        ("max_tokens", 0),
        ("logprobs", 21),
        ("priority", 2**40),
        ("user", "u" * 2000),
        ("logit_bias", {"49160": 1}),
        ("logit_bias", {"1": float("nan")}),
        ("stop_token_ids", [49_160]),
        ("stop_token_ids", list(range(3, 67))),
        ("stop", ["s"] * 65),
        ("n", 129),
        ("best_of", 3),
        ("suffix", "s"),
        ("tools", [{"type": "function"}]),
        ("response_format", {"type": "json_schema"}),
        ("messages", []),
        ("messages", [{"role": "narrator", "content": "4"}]),
        ("messages", [{"role": "assistant", "tool_calls": [{"id": "1"}]}]),
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]),
    ],
)
def test_bad_fields_are_named(preparer, field, value):
    answer = prepare(preparer, {field: value} if field == "messages" else {"prompt": "a", field: value})
    assert answer.status == 400
    assert answer.param.startswith(field)
    assert field in answer.message


@pytest.mark.parametrize("body", [b"", b"[]", b"{}", b'{"messages": [', b'{"x":' + b"[" * 100_000])
def test_junk_is_a_400(preparer, body):
    assert prepare(preparer, body).status == 400


@pytest.mark.parametrize("make", [lambda text: {"prompt": text}, lambda text: chat(("user", text))])
@pytest.mark.parametrize("words", [8192, 4_000_000])
def test_a_prompt_too_long_is_refused_quickly(preparer, make, words):
    started = time.process_time()
    answer = prepare(preparer, make(" word" * words))
    assert time.process_time() - started < 3  # tokenising four million words takes far longer
    assert (answer.status, answer.code) == (400, "context_length_exceeded")
    assert answer.message.startswith("This model's maximum context length is 8192 tokens")


def test_a_long_text_of_few_tokens_fits(preparer):
    assert len(tokens(preparer, {"prompt": " responsibilities" * 8191})) == 8191
