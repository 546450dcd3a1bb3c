"""The grammar of a reply in Harmony: at most one thought, then an answer or one call.

It leaves out `<|call|>` and `<|return|>`: a stop token may follow any whole reply.
"""

from tf_actor.actors.chat.formats.harmony.parser import CHANNEL, CONSTRAIN, END, MESSAGE, START
from tf_actor.actors.chat.grammars.terms import ANY_TEXT, ReplySpec, call_rules, literal
from tf_actor.actors.chat.request import ParsedRequest, Tool
from tf_actor.actors.chat.schemas.enforcing import reply_rule
from tf_actor.protocol.messages.from_preparer import Markup


def harmony_rules(spec: ReplySpec) -> list[str]:
    markers = {"begin": START, "channel": CHANNEL, "constrain": CONSTRAIN, "body": MESSAGE, "end": END}
    request, schema = spec.request, spec.request.reply_schema
    return [
        f"start: {_start(request, spec.markup)}",
        *(f"{name}: {spec.spell(marker)}" for name, marker in markers.items()),
        'next: end begin "assistant"',
        'thought: channel "analysis" body TEXT next',
        'preamble: channel "commentary" body TEXT next',
        'final: channel "final" json_type? body reply',
        'json_type: " "? constrain "json" | " json"',
        f"reply: {reply_rule(schema) if schema and not request.must_call else 'TEXT'}",
        f"TEXT: {ANY_TEXT}",
        *(call_rules(spec, _call) if request.callable_tools else ()),
    ]


def _start(request: ParsedRequest, markup: Markup) -> str:
    if request.must_call:
        answer = "call"
    elif request.reply_schema:  # a preamble would be content beside the JSON
        answer = "(call | final)" if request.callable_tools else "final"
    else:
        answer = "preamble? (call | final)"
    if markup.prompt_ending != "open_turn":
        return ('begin "assistant" ' if markup.prompt_ending == "closed_turn" else "") + f"thought? {answer}"
    if request.must_call:
        return "next call"
    return "reply" if request.reply_schema else "reply (next call)?"


def _call(spec: ReplySpec, tool: Tool, arguments: str) -> str:
    recipient = f" to=functions.{tool.name}"
    header = f'channel {literal("commentary" + recipient)} | {literal(recipient)} channel "commentary"'
    return f"({header}) json_type? body {arguments}"
