"""The grammar of free text and then calls, where no marker tells a call from text, as in Llama 3.

The lexer never goes back, so the text is cut after each `{"name": "`. From there it goes on as a call, or as
text that cannot be taken for one.
"""

from tf_actor.actors.chat.grammars.terms import ANY_TEXT, literal
from tf_actor.actors.chat.request import Tool
from tf_actor.protocol.messages.from_preparer import Markup

_CUT = '{"name": "'


def text_and_bare_calls(tools: list[Tool], markup: Markup) -> list[str]:
    """The rule `text_and_calls`, which names `call` and the rules of the arguments."""
    heads = [literal(f'{_after_quote(tool.name)}, "parameters": ') for tool in tools]
    calls = " | ".join(f"{head} arguments_{index}" for index, head in enumerate(heads))
    offered = " | ".join(literal(_after_quote(name)) for name in markup.tool_names)
    return [
        "text_and_calls: TEXT | TO_CUT NEXT_TO_CUT* (LAST_TEXT | calls_from_cut)",
        f'calls_from_cut: ({calls}) "}}" {further_bare_calls(markup)}',
        r"KIND: /\x22type\x22\s*:\s*\x22[^\x22]*\x22\s*,\s*/",
        r"ARGUMENTS: /\x22(arguments|parameters)\x22/",
        rf"CALLED_NAME: {offered} | /[^\x22]*\x22\s*,\s*/ KIND? ARGUMENTS",
        r"CALL_START: /\{\s*/ KIND? (/\x22name\x22\s*:\s*\x22/ CALLED_NAME | ARGUMENTS)",
        # With any bytes rather than any text, llguidance sees at once that a barred start has no way on.
        r"BYTES: ~/[^\s\S]/",
        f"TEXT: {ANY_TEXT} & ~(BYTES ({literal(_CUT)} | CALL_START) BYTES)",
        f"TO_CUT: TEXT {literal(_CUT)}",
        "NEXT_TO_CUT: TO_CUT & ~(CALLED_NAME BYTES)",
        "LAST_TEXT: TEXT & ~(CALLED_NAME BYTES)",
    ]


def further_bare_calls(markup: Markup) -> str:
    return "" if markup.single_call else '("; " call)*'


def _after_quote(name: str) -> str:
    return literal(name)[1:]
