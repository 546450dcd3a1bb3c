"""The paths that an engine and a router both serve, each with its dialect."""

from msgspec import Struct

from tf_actor.actors.dialects.anthropic_replies import MessagesReply
from tf_actor.actors.dialects.openai_replies import ChatReply, CompletionReply
from tf_actor.actors.dialects.reply import ReplyFormat
from tf_actor.actors.dialects.responses_replies import ResponsesReply
from tf_actor.protocol.messages.to_preparer import Dialect, Query


class Endpoint(Struct, frozen=True):
    path: str
    dialect: Dialect
    id_prefix: str
    reply_format: type[ReplyFormat]


ENDPOINTS = (
    Endpoint("/v1/chat/completions", "chat", "chatcmpl-", ChatReply),
    Endpoint("/v1/completions", "completions", "cmpl-", CompletionReply),
    Endpoint("/v1/messages", "messages", "msg_", MessagesReply),
    Endpoint("/v1/responses", "responses", "resp_", ResponsesReply),
)
QUERIES: dict[str, Query] = {
    "/tokenize": "tokenize",
    "/detokenize": "detokenize",
    "/v1/messages/count_tokens": "count_tokens",
}
