import os
import subprocess
import sys

import pytest

PROGRAM = """
import psutil
from tf_actor.cli.masking import mask_arguments
name = psutil.Process().name()
mask_arguments(["hunter" + "2"])
print(name == psutil.Process().name(), ascii(" ".join(psutil.Process().cmdline())))
"""


def output_in(environment):
    command = [sys.executable, "-c", PROGRAM, b"mod\xe8le", "--api-key", "hunter2", "--api-key=hunter2"]
    return subprocess.check_output(command, env=environment, text=True, stderr=subprocess.STDOUT)


@pytest.mark.parametrize(
    "environment", [os.environ, {"PATH": "/usr/local/bin:/usr/bin:/bin"}], ids=["usual", "bare"]
)
def test_a_key_is_masked_and_the_process_keeps_its_name(environment):
    shown = output_in(environment)
    assert shown.startswith("True") and "--api-key ******* --api-key=*******" in shown


def test_a_key_that_stays_visible_is_warned_of():
    shown = output_in({})
    assert ("hunter2" in shown) == ("The list of processes shows the key" in shown)
