import os
import subprocess
import sys

import pytest

PROGRAM = f"""#!{sys.executable}
import psutil
from tf_actor.cli.masking import mask_arguments
mask_arguments(["hunter" + "2"])
process = psutil.Process()
print(process.name(), process.environ().get("KEPT"), ascii(" ".join(process.cmdline())))
"""
ENVIRONMENTS = {
    "usual": os.environ | {"KEPT": "yes"},
    "bare": {"KEPT": "yes"},
    "empty": {},
    "first variable replaced at start-up": {"LC_CTYPE": "C", "KEPT": "yes"},
}


@pytest.mark.parametrize("environment", ENVIRONMENTS.values(), ids=ENVIRONMENTS)
def test_a_key_is_masked_and_the_process_keeps_its_name_and_environment(tmp_path, environment):
    program = tmp_path / "tf-actor"
    program.write_text(PROGRAM)
    program.chmod(0o700)
    command = [program, b"mod\xe8le", "--api-key", "hunter2", "--api-key=hunter2", "--port", "8000"]
    shown = subprocess.check_output(command, env=environment, text=True, stderr=subprocess.STDOUT)
    assert shown.startswith(f"tf-actor {environment.get('KEPT')} ")
    assert "--api-key ******* --api-key=******* --port 8000" in shown and "hunter2" not in shown
