"""Running work side by side."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_Result = TypeVar("_Result")


async def first_of(*jobs: Awaitable[Any]) -> None:
    """Return or raise as the first job to end does, after cancelling the rest."""
    await _until(asyncio.FIRST_COMPLETED, jobs)


async def all_of(*jobs: Awaitable[Any]) -> None:
    """Wait for every job. The first error cancels the rest, and is raised as it is."""
    await _until(asyncio.FIRST_EXCEPTION, jobs)


async def _until(condition: str, jobs: tuple[Awaitable[Any], ...]) -> None:
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=condition)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in tasks:
        if task in done:
            task.result()


def in_daemon_thread(work: Callable[[], _Result]) -> Future[_Result]:
    """For work that may never end. A pool's thread would keep the process waiting for it."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
