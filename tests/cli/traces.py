"""Small traces in the two public formats."""

import json


def chat_line(milliseconds, tokens, ids, output=4):
    return {"timestamp": milliseconds, "input_length": tokens, "output_length": output, "hash_ids": ids}


def write_chat(path, lines):
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return str(path)


def step(t, tokens, ids, output=4, **more):
    return {"t": t, "type": "s", "in": tokens, "out": output, "hash_ids": list(ids), **more}


def sub_agent(ended, *steps):
    return {"t": ended, "type": "subagent", "requests": steps}


def write_agent(path, steps, scope="local"):
    path.write_text(json.dumps({"block_size": 64, "hash_id_scope": scope, "requests": steps}))
    return str(path)


CHAT = [
    chat_line(5000, 1100, [0, 1, 2]),
    chat_line(5050, 600, [0, 3]),
    chat_line(5200, 1600, [0, 1, 4, 5]),
]
"""The third request continues the first, whose last block was not full."""

FAMILY = [
    step(0, 130, [1, 2], think_time=0),
    sub_agent(50, step(0, 64, [7]), step(5, 128, [7, 8], think_time=0.125)),
    sub_agent(40, step(0, 128, [7, 9], output=30)),
    step(50.25, 200, [1, 2, 3], think_time=45),
]
"""An agent starts two others, and goes on a quarter of a second after the last has ended."""
