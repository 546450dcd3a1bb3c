"""Running work side by side."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, NoReturn, TypeVar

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


class Background:
    """Holds tasks that are started along the way. Their owner awaits `watch`, so that none can fail unnoticed."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._errors: list[BaseException] = []
        self._has_failed = asyncio.Event()

    def start(self, job: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._note_end)
        return task

    async def watch(self) -> NoReturn:
        """Raise the first error."""
        await self._has_failed.wait()
        raise self._errors[0]

    async def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _note_end(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._errors.append(error)
            self._has_failed.set()


def in_daemon_thread(work: Callable[[], _Result]) -> Future[_Result]:
    """Start work that may never end. A pool's thread would keep the process waiting for it."""
    future: Future[_Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def in_background_thread(work: Callable[[], _Result]) -> asyncio.Task[_Result]:
    """Like `in_daemon_thread`, for an event loop. The task ends with the loop, and then ignores the thread."""

    async def wait(job: Future[_Result]) -> _Result:
        return await asyncio.wrap_future(job)

    return asyncio.create_task(wait(in_daemon_thread(work)))
