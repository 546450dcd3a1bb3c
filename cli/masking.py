"""Hides keys that were given as flags from the system's list of processes."""

import sys
from collections.abc import Collection

from setproctitle import getproctitle, getthreadtitle, setproctitle, setthreadtitle

from tf_actor.cli.printing import printable


def mask_arguments(secrets: Collection[str]) -> None:
    masked = [_mask(argument, secrets) for argument in sys.orig_argv]
    if masked != sys.orig_argv:
        name = getthreadtitle()
        setproctitle(printable(" ".join(masked)))
        setthreadtitle(name)  # the title has replaced the name that `pkill tf-actor` looks for
        if not getproctitle():  # it fails silently in an empty environment, as under `env -i`
            print(
                "warning  access   The list of processes shows the key. Use a file or a variable.",
                file=sys.stderr,
            )


def _mask(argument: str, secrets: Collection[str]) -> str:
    if argument in secrets:
        return "*" * len(argument)
    flag, sign, value = argument.partition("=")
    return flag + sign + "*" * len(value) if value in secrets else argument
