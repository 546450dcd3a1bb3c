"""Runs downloads so that a command can end in the middle of one."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from tf_actor.cli.log_relay import exit_at_once
from tf_actor.cli.printing import report_error
from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.system.concurrency import in_daemon_thread

Result = TypeVar("Result")


class Downloads:
    def __init__(self) -> None:
        self._jobs: list[Future[Any]] = []

    @property
    def are_running(self) -> bool:
        return any(job.running() for job in self._jobs)

    async def run(self, function: Callable[..., Result], *arguments: object) -> Result:
        job = in_daemon_thread(partial(function, *arguments))
        self._jobs.append(job)
        return await asyncio.wrap_future(job)


@contextlib.contextmanager
def abandonable_downloads() -> Iterator[Downloads]:
    """If one still runs when the block ends, so does the process: a normal exit would wait for the hub."""
    downloads, status = Downloads(), 0
    try:
        yield downloads
    except OperatorError as error:
        if not downloads.are_running:
            raise
        status = report_error(error)
    if downloads.are_running or status:
        exit_at_once(status)
