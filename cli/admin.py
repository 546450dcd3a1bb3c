"""The commands that talk to a running server's admin socket."""

import argparse
import os
import time
from collections.abc import Callable
from typing import NoReturn

import msgspec

from tf_actor.cli.flags import Commands, add_command
from tf_actor.cli.printing import print_json
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.messages import to_admin
from tf_actor.protocol.messages.to_admin import Answer, Operation, RequestStatus
from tf_actor.protocol.system.secret import read_secret
from tf_actor.recipes.options import OPTIONS
from tf_actor.recipes.setup import runtime

_ANSWER_SECONDS = 10
_WATCH_SECONDS = 0.25
_TUNABLE = ("max_gap_ms", "decode_share")


def register(commands: Commands) -> None:
    def add(name: str, summary: str, run: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        parser = add_command(commands, name, summary)
        parser.set_defaults(run=run)
        parser.add_argument(
            "--admin", metavar="ENDPOINT", help="the admin socket (default: the one server's)"
        )
        parser.add_argument("--port", type=int, help="the server's HTTP port, if several are running")
        default = None if os.environ.get("TF_ACTOR_SECRET") else os.environ.get("TF_ACTOR_SECRET_FILE")
        parser.add_argument("--secret-file", default=default, metavar="FILE", help="for a tcp:// socket")
        return parser

    form = add("ps", "list the requests in the server", _ps).add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON instead of a table")
    form.add_argument("--watch", action="store_true", help="show live progress bars until Ctrl-C")
    add("cancel", "end one request", _cancel).add_argument("id", metavar="ID")
    add("stats", "show the queue, the KV cache and missed gaps", _stats)
    tune = add("tune", "show or change the bound and the streams' share", _tune)
    for name in _TUNABLE:
        tune.add_argument(
            *OPTIONS[name].flags, metavar=OPTIONS[name].placeholder, help=OPTIONS[name].description
        )
    backends = add("backends", "list, add or drain a router's backends", _backends)
    backends.add_argument(
        "--add", action="append", default=[], metavar="URL", help="add one, or take back one that is draining"
    )
    backends.add_argument(
        "--drain", action="append", default=[], metavar="URL", help="let its requests end, then drop it"
    )
    add("down", "stop the server", _down)


def _ask(args: argparse.Namespace, operation: Operation) -> Answer:
    """Raises OperatorError unless the server answers `ok`."""
    import zmq

    from tf_actor.protocol.system.link import connect

    endpoint = _endpoint(args)
    if not endpoint.startswith(("ipc://", "tcp://")) or not runtime.is_served(endpoint):
        raise OperatorError(f"No server is listening at {endpoint}.")
    secret = read_secret(args.secret_file) if endpoint.startswith("tcp://") else None
    with zmq.Context() as context, context.socket(zmq.REQ) as socket:
        socket.linger = 0
        socket.rcvtimeo = socket.sndtimeo = _ANSWER_SECONDS * 1000
        try:
            connect(socket, endpoint, secret, "admin")
            socket.send(msgspec.json.encode(operation))
            answer = msgspec.json.decode(socket.recv(), type=Answer)
        except zmq.Again as error:
            hint = " Is the secret the server's?" if secret else ""
            raise OperatorError(f"{endpoint} did not answer within {_ANSWER_SECONDS} s.{hint}") from error
        except (zmq.ZMQError, msgspec.MsgspecError) as error:
            raise OperatorError(f"Cannot use {endpoint} as an admin socket: {error}.") from error
    if not answer.ok:
        raise OperatorError(answer.error)
    return answer


def _endpoint(args: argparse.Namespace) -> str:
    if args.port is not None and not args.admin:
        return runtime.default_admin_endpoint(args.port)
    if named := args.admin or os.environ.get("TF_ACTOR_ADMIN"):
        return str(named)
    running = runtime.running_admin_endpoints()
    if not running:
        raise OperatorError("No server of yours is running. If it was given --admin, give the same here.")
    if len(running) > 1:
        ports = ", ".join(endpoint.rpartition("-")[2] for endpoint in running)
        raise OperatorError(f"Servers are running on ports {ports}. Choose one with --port.")
    return running[0]


def _ps(args: argparse.Namespace) -> int:
    if args.watch:
        _watch(args)
    requests = _ask(args, to_admin.ListRequests()).requests or []
    if args.json:
        print_json(requests)
        return 0
    rows = [("ID", "STATE", "PROMPT", "CACHED", "GENERATED", "AGE"), *map(_ps_row, requests)]
    if backends := [request.backend for request in requests if request.backend]:
        last_column = ["BACKEND", *backends]
    elif (stats := _ask(args, to_admin.GetStats()).stats) and stats.gap_bound_ms:
        last_column = ["BOUND", *[f"{stats.gap_bound_ms:.0f}ms"] * len(requests)]
    else:
        return _print_rows(rows)
    return _print_rows([(*row, cell) for row, cell in zip(rows, last_column, strict=False)])


def _backends(args: argparse.Namespace) -> int:
    backends = _ask(args, to_admin.ChangeBackends(tuple(args.add), tuple(args.drain))).backends or []
    header = "URL", "STATE", "KIND", "CONTEXT", "OPEN", "SERVED", ""
    return _print_rows([header, *map(_backend_row, backends)])


def _backend_row(backend: to_admin.BackendStatus) -> tuple[str, ...]:
    counts = backend.context, backend.open_requests, backend.served
    return backend.url, backend.state, backend.kind, *map(str, counts), backend.trouble or ""


def _print_rows(rows: list[tuple[str, ...]]) -> int:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    return 0


def _ps_row(request: RequestStatus) -> tuple[str, ...]:
    return (
        request.id,
        request.activity,
        f"{request.prefilled_tokens}/{request.prompt_tokens}",
        str(request.cached_tokens),
        str(request.generated_tokens),
        f"{request.age_seconds:.1f}s",
    )


def _watch(args: argparse.Namespace) -> NoReturn:
    from rich.console import Console
    from rich.live import Live

    from tf_actor.cli.request_board import LINES_AROUND_REQUESTS, request_board

    console = Console()
    if not console.is_interactive:
        raise OperatorError("--watch needs a terminal. In a script, use `tf-actor ps --json`.")
    args.admin = _endpoint(args)  # stay with this server if another starts
    with Live(console=console, auto_refresh=False) as live:
        while True:
            room = max(1, console.height - LINES_AROUND_REQUESTS)
            requests = _ask(args, to_admin.ListRequests(room)).requests or []
            stats = _ask(args, to_admin.GetStats()).stats
            assert stats
            live.update(request_board(requests, stats, console.width), refresh=True)
            time.sleep(_WATCH_SECONDS)


def _cancel(args: argparse.Namespace) -> int:
    _ask(args, to_admin.CancelRequest(args.id))
    print(f"Cancelled {args.id}.")
    return 0


def _stats(args: argparse.Namespace) -> int:
    print_json(_ask(args, to_admin.GetStats()).stats)
    return 0


def _tune(args: argparse.Namespace) -> int:
    given = {name: text for name in _TUNABLE if (text := getattr(args, name)) is not None}
    values = {name: OPTIONS[name].convert(text, OPTIONS[name].flags[0]) for name, text in given.items()}
    print_json(_ask(args, to_admin.SetSettings(**values)).settings)
    return 0


def _down(args: argparse.Namespace) -> int:
    endpoint = _endpoint(args)
    _ask(args, to_admin.Down())
    while runtime.is_served(endpoint):  # it closes last, after the port and the workers
        time.sleep(0.05)
    print("The server has stopped.")
    return 0
