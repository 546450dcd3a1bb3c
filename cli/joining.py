"""The process of `tf-actor worker`, for every rank but 0."""

import argparse
import asyncio
import contextlib
import logging
import os
import signal
import sys
import threading
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec
import uvloop

from tf_actor.actors.fleet.agent import Agent, Fetch
from tf_actor.cli.downloading import abandonable_downloads
from tf_actor.cli.flags import explicit_settings, read_settings
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.messages.to_supervisor import Join
from tf_actor.protocol.messages.to_worker import Start
from tf_actor.protocol.system.concurrency import first_of
from tf_actor.protocol.system.identity import software_versions
from tf_actor.protocol.system.link import tcp_endpoint
from tf_actor.protocol.system.network import link_environment
from tf_actor.protocol.system.secret import read_secret
from tf_actor.recipes.setup import runtime
from tf_actor.recipes.setup.node_files import NodeFiles
from tf_actor.workers.entry import run_worker


def follow(args: argparse.Namespace) -> int:
    settings = read_settings(args)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tf_actor").setLevel(logging.INFO)
    # What a shell on this node happens to set is not the operator's word on a worker that rank 0 started.
    given: dict[str, Any] = {} if args.attached else msgspec.to_builtins(explicit_settings(args))
    given.pop("api_key", None)  # only rank 0 has a use for keys
    start = Start(
        endpoint=tcp_endpoint(args.head, settings.cluster.control_port),
        secret=_read_line() if args.attached else read_secret(settings.server.secret_file),
        rank=args.rank,
        life=0,
        local_rank=args.local_rank,
        local_size=args.local_size,
        environment=link_environment(args.head),
    )
    own_folders = [_take_own_folder(given, setting) for setting in ("model", "engram", "draft_model")]
    join = Join(args.rank, software_versions(), given)
    with abandonable_downloads() as downloads, contextlib.ExitStack() as cleanup:
        if args.attached:
            cleanup.enter_context(
                runtime.sole_agent(f"{args.head}-{settings.cluster.control_port}-{args.rank}")
            )
        files = NodeFiles(cache(lambda: cleanup.enter_context(runtime.server_folder())), *own_folders)
        fetch = partial(downloads.run, files.fetch)
        uvloop.run(_follow(join, start, settings.cluster.join_timeout_s, fetch, attached=args.attached))
    return 0


def _take_own_folder(given: dict[str, Any], setting: str) -> str | None:
    """A folder is this node's own affair, so it leaves the settings that rank 0 compares."""
    if not given.get(setting) or not Path(given[setting]).expanduser().is_dir():
        return None
    return str(Path(given.pop(setting)).expanduser().resolve())


async def _follow(join: Join, start: Start, join_seconds: float, fetch: Fetch, *, attached: bool) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    if attached:
        threading.Thread(target=_await_end_of_input, args=(loop, stop), daemon=True).start()
    await first_of(Agent(join, start, join_seconds, run_worker, fetch).run(), stop.wait())


def _read_line() -> str:
    if not (line := sys.stdin.readline(4096).strip()):
        raise OperatorError(
            "No secret came on the standard input. Does --ssh-command close it, as `ssh -n` does?"
        )
    return line


def _await_end_of_input(loop: asyncio.AbstractEventLoop, stop: asyncio.Event) -> None:
    with contextlib.suppress(OSError, RuntimeError):  # the loop may have closed already
        while os.read(sys.stdin.fileno(), 4096):
            pass
        loop.call_soon_threadsafe(stop.set)
