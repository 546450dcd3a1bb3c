"""Ending a command in the middle of a download."""

import contextlib
from collections.abc import Iterator

from tf_actor.cli.log_relay import exit_at_once
from tf_actor.cli.printing import report_error
from tf_actor.protocol.errors import OperatorError
from tf_actor.recipes.setup.fetching import Downloads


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
