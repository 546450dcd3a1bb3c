"""Turns an error that is raised before a reply has begun into a response, in its dialect's shape."""

from aiohttp import web
from aiohttp.typedefs import Handler

from tf_actor.actors.http import limits
from tf_actor.actors.http.context import context_of
from tf_actor.actors.http.errors import CLIENT_CLOSED_REQUEST, ApiError, anthropic_error, openai_error


@web.middleware
async def shape_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        response = _error_response(request, error)
        if request.content.exception():  # or aiohttp would read on, and log a traceback for bad input
            request.content.feed_eof()
            response.force_close()
        return response
    except web.HTTPClientError as error:
        message = f"{error.reason}: {request.method} {request.path}"
        response = _error_response(request, ApiError(error.status, message))
        if "Allow" in error.headers:
            response.headers["Allow"] = error.headers["Allow"]
        return response
    except ConnectionError:  # a write noticed the hang-up before aiohttp cancelled the handler
        context = context_of(request)
        context.outcome = context.outcome or "hung_up"
        return web.Response(status=CLIENT_CLOSED_REQUEST)


def _error_response(request: web.Request, error: ApiError) -> web.Response:
    context_of(request).outcome = error.outcome
    shape = anthropic_error if request.path.startswith("/v1/messages") else openai_error
    response = web.Response(status=error.status, body=shape(error), content_type="application/json")
    if error.status in (429, 503):
        response.headers["Retry-After"] = str(limits.RETRY_AFTER_SECONDS)
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
