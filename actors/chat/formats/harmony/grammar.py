"""The grammar of a reply in Harmony: at most one thought, then an answer or one call.

It leaves out `<|call|>` and `<|return|>`: a stop token may follow any whole reply.
"""

from collections.abc import Callable

from tf_actor.actors.chat.formats.harmony.parser import CHANNEL, CONSTRAIN, END, MESSAGE, START
from tf_actor.actors.chat.grammars.terms import ANY_TEXT, callable_tools, literal
from tf_actor.actors.chat.request import ParsedRequest
from tf_actor.actors.chat.schemas.enforcing import arguments_rules, reply_rule
from tf_actor.protocol.messages.from_preparer import Markup


def harmony_rules(request: ParsedRequest, markup: Markup, spell: Callable[[str], str]) -> list[str]:
    """`spell` gives a marker as the grammar names it."""
    markers = {"begin": START, "channel": CHANNEL, "constrain": CONSTRAIN, "body": MESSAGE, "end": END}
    schema = request.reply_schema
    return [
        f"start: {_start(request, markup)}",
        *(f"{name}: {spell(marker)}" for name, marker in markers.items()),
        'next: end begin "assistant"',
        'thought: channel "analysis" body TEXT next',
        'preamble: channel "commentary" body TEXT next',
        'final: channel "final" json_type? body reply',
        'json_type: " "? constrain "json" | " json"',
        f"reply: {reply_rule(schema) if schema and not _must_call(request) else 'TEXT'}",
        f"TEXT: {ANY_TEXT}",
        *_call_rules(request),
    ]


def _start(request: ParsedRequest, markup: Markup) -> str:
    if _must_call(request):
        answer = "call"
    elif request.reply_schema:  # a preamble would be content beside the JSON
        answer = "(call | final)" if callable_tools(request) else "final"
    else:
        answer = "preamble? (call | final)"
    if markup.harmony != "open_turn":
        return ('begin "assistant" ' if markup.harmony == "closed_turn" else "") + f"thought? {answer}"
    if _must_call(request):
        return "next call"
    return "reply" if request.reply_schema else "reply (next call)?"


def _must_call(request: ParsedRequest) -> bool:
    return request.tool_choice.mode == "required"


def _call_rules(request: ParsedRequest) -> list[str]:
    calls = []
    for index, tool in enumerate(callable_tools(request)):
        recipient = f" to=functions.{tool.name}"
        header = f'channel {literal("commentary" + recipient)} | {literal(recipient)} channel "commentary"'
        calls.append(f"({header}) json_type? body arguments_{index}")
    return [f"call: {' | '.join(calls)}", *arguments_rules(request)] if calls else []
