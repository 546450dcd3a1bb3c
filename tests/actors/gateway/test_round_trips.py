"""A reply of ours is valid input in its own dialect and chat format, wherever it was cut."""

import json
import random
import re

import pytest
from tokenizers import Tokenizer

from tests.actors.chat.tagged import gemma, qwen
from tests.actors.chat.test_deepseek import ENCODINGS, Model
from tests.actors.chat.test_harmony import CALL, NEXT
from tests.actors.chat.test_histories import TEMPLATES
from tests.actors.gateway.conversations import TOOLS, prepare, prompt_text, with_special_markers
from tests.actors.gateway.harness import CHAT, HELLO, MESSAGES, RESPONSES
from tf_actor.actors.chat.transcript import Transcript
from tf_actor.actors.gateway import routes
from tf_actor.actors.preparer.preparer import Preparer

pytestmark = pytest.mark.asyncio(loop_scope="module")

CUTS = 8
ARGUMENTS = '{"city": "w2w"}'
HERMES_CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
REPLIES = {
    "hermes": f"<think>\nHm\n</think>\n\nw1w\n{HERMES_CALL}\n{HERMES_CALL}",
    "alternating": f"w1w\n{HERMES_CALL}",
    "parts": f"[THINK]Hm[/THINK]w1w\n{HERMES_CALL}",
    "llama3": f'w1w\n\n{{"name": "weather", "parameters": {ARGUMENTS}}}',
    "harmony": f"<|channel|>analysis<|message|>Hm{NEXT}<|channel|>commentary<|message|>w1w{NEXT}{CALL}{ARGUMENTS}",
    "qwen_xml": "Hm\n</think>\n\nw1w\n\n" + qwen(json.loads(ARGUMENTS)) * 2,
    "gemma4": "<|channel>thought\nHm\n<channel|>w1w" + gemma(json.loads(ARGUMENTS)) * 2,
    "mistral": f'w1w[TOOL_CALLS][{{"name": "weather", "arguments": {ARGUMENTS}}}]',
    "mistral_args": f"w1w[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]weather[ARGS]{ARGUMENTS}",
}


def with_results(dialect, reply):
    """The history as a client would send it next, and the number of calls in it."""
    if dialect == "chat":
        turns = [reply["choices"][0]["message"]]
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": "w3w"}
            for call in turns[0].get("tool_calls") or ()
        ]
    elif dialect == "messages":
        turns = [{"role": "assistant", "content": reply["content"]}]
        ids = [block["id"] for block in reply["content"] if block["type"] == "tool_use"]
        results = [
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": "w3w"}]}
            for id in ids
        ]
    else:
        turns = reply["output"]
        ids = [item["call_id"] for item in turns if "call_id" in item]
        results = [{"type": "function_call_output", "call_id": id, "output": "w3w"} for id in ids]
    history = [*HELLO, *turns, *results, *HELLO]
    return {"messages": history, "input": history, "tools": TOOLS[dialect]}, len(results)


@pytest.mark.parametrize("format", [*REPLIES, *ENCODINGS])
async def test_a_reply_is_valid_input(server, tiny, tmp_path, monkeypatch, format):
    if format in ENCODINGS:
        model = Model(tmp_path, format)
        preparer, text = (
            model.preparer,
            "Hm</think>" + model.written(("weather", {"city": "w2w"}), content="w1w"),
        )
    else:
        preparer, text = Preparer(with_special_markers(tiny(*TEMPLATES[format]))), REPLIES[format]
    tokens = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text, add_special_tokens=False).ids
    prepared = prepare(preparer, "chat", {"messages": HELLO, "tools": TOOLS["chat"]})
    # A server for each format would take seconds to start, so this one reads the tokens as that model's.
    monkeypatch.setattr(routes, "Transcript", lambda *_: Transcript(prepared, preparer.vocabulary()))
    for length in [*random.Random(format).sample(range(1, len(tokens)), CUTS), len(tokens)]:
        for dialect, path in ("chat", CHAT), ("messages", MESSAGES), ("responses", RESPONSES):
            posted = server.post(path, messages=HELLO, input=HELLO, tools=TOOLS[dialect])
            reply = await (await server.serve(posted, tokens[:length], "length")).json()
            body, calls = with_results(dialect, reply)
            shown, sent = prompt_text(preparer, dialect, body), json.dumps(body["input"])
            assert sorted(re.findall(r"w\dw", shown)) == sorted(re.findall(r"w\dw", sent))
            assert length < len(tokens) or (calls == text.count("w2w") and "w1w" in shown)
