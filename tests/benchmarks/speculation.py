"""Tokens per second with and without speculation, in turns, on replies that copy, edit or invent.

With `--streams`, so many replies to each task run at once, and their rates are added. Two starts of one server can
differ by several percent, so a small effect needs `--starts`.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

from tests.support.checkpoints import REAL_MODEL
from tests.support.server import running_server

CODE = """def summarise_orders(orders, tax_rate):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["price"] * order["quantity"]
        if order["country"] != "home":
            amount += amount * tax_rate
        totals[order["customer"]] = totals.get(order["customer"], 0) + amount
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    for customer, total in ranked[:10]:
        print(f"{customer:20} {total:10.2f}")
    return ranked
"""
PROSE = (
    "The harbour opens at six, when the first boats return with the night's catch. Buyers gather under the "
    "clock tower and bid by raising a hand. By nine the quay is washed down, and the ferries take over. "
    "In winter the timetable depends on the wind, so travellers should ring the office before they set out. "
    "Dogs ride for free, but bicycles need a ticket of their own."
)
# The prompt, the start of the reply, and the temperature. A model this small needs the start to stay on task.
TASKS = {
    "copy prose, greedy": (f"Repeat this text exactly:\n\n{PROSE}", "The harbour", 0),
    "edit code, greedy": (
        f"Rename `orders` to `sales` in this function:\n\n```python\n{CODE}```",
        "```python\ndef summarise_sales(sales,",
        0,
    ),
    "a story, sampled": ("Write a story about a lighthouse.", "", 0.7),
    "a story, greedy": ("Write a story about a lighthouse.", "", 0),
    "an explanation, sampled": ("Explain how vaccines work.", "", 0.7),
    "an explanation, greedy": ("Explain how vaccines work.", "", 0),
}


def run(server, prompt, start, temperature, seed):
    messages = [{"role": "user", "content": prompt}, *[{"role": "assistant", "content": start}] * bool(start)]
    request = {"messages": messages, "temperature": temperature, "seed": seed, "max_tokens": 150}
    with server.openai() as client:
        stream = client.chat.completions.create(
            model=server.model, **request, stream=True, extra_body={"continue_final_message": bool(start)}
        )
        times, texts = zip(
            *((time.perf_counter(), each.choices[0].delta.content) for each in stream), strict=True
        )
    return (len(times) - 1) / (times[-1] - times[0]), texts


def run_together(server, task, seeds):
    with ThreadPoolExecutor(len(seeds)) as threads:
        rates, replies = zip(*threads.map(partial(run, server, *task), seeds), strict=True)
    return sum(rates), replies


def compare(servers, task, repeats, streams):
    rates = {server: [] for server in servers}
    for seed in range(repeats):
        replies = set()
        for server in servers[:: 1 if seed % 2 else -1]:
            rate, reply = run_together(server, task, range(seed * streams, (seed + 1) * streams))
            rates[server].append(rate)
            replies.add(reply)
        assert len(replies) == 1, "speculation changed the reply"
    return zip(*rates.values(), strict=True)


def measure(args, pairs, on_first):
    """Start both servers, and add each task's pairs of rates."""
    flags = {True: ("--draft-model", args.draft_model), False: ("--no-speculate",)}
    with (
        running_server(args.model, *flags[on_first]) as first,
        running_server(args.model, *flags[not on_first]) as second,
    ):
        on, off = (first, second) if on_first else (second, first)
        for name in pairs:
            pairs[name] += compare([on, off], TASKS[name], args.repeat, args.streams)
        return [server.stats()["missed_gaps"] for server in (on, off)], on.stats()["drafters"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--repeat", type=int, default=5)
    parser.add_argument("--starts", type=int, default=1)
    parser.add_argument("--draft-model", default="none")
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--tasks", default="", help="run only those whose names hold this")
    args = parser.parse_args()
    pairs = {name: [] for name in TASKS if args.tasks in name}
    counts = [measure(args, pairs, on_first=start % 2 == 0) for start in range(args.starts)]
    for name, rates in pairs.items():
        (on, off), ratio = map(median, zip(*rates, strict=True)), median(a / b for a, b in rates)
        print(f"{name:24} on {on:6.1f}  off {off:6.1f}  {ratio:.2f}x")
    for missed, drafts in counts:
        print("Missed gaps, on and off:", *missed, "Drafts:", drafts)
