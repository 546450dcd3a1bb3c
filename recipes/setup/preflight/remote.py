"""Asking another node for its facts, by the ssh command that would start its workers."""

import subprocess
from importlib.metadata import version

import msgspec
from msgspec import Struct

from tf_actor.protocol.errors import OperatorError
from tf_actor.protocol.settings import ClusterSettings
from tf_actor.protocol.system.placement import ssh_command
from tf_actor.recipes.setup.preflight.facts import NodeFacts, Question

FACTS_FLAG = "--node-facts"
ANSWER_SECONDS = 20

_MARK = "tf-actor facts: "  # a login script may print anything around it
_SSH_FAILED = 255
_CANNOT_RUN = (126, 127)
_LONGEST_QUOTE = 200


class _AnyRelease(Struct):
    version: str


def encode_answer(facts: NodeFacts) -> str:
    return f"\n{_MARK}{msgspec.json.encode(facts).decode()}"


def ask_node(cluster: ClusterSettings, node: str, question: Question) -> NodeFacts:
    command = ssh_command(cluster, node, ["doctor", FACTS_FLAG, msgspec.json.encode(question).decode()])
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=ANSWER_SECONDS
        )
    except OSError as error:
        raise OperatorError(
            f"Cannot run {command[0]} to reach {node}: {error.strerror}. "
            "Install OpenSSH's client, mend --ssh-command, or use --launch manual."
        ) from error
    except subprocess.TimeoutExpired as error:
        raise OperatorError(
            f"{node} did not answer within {ANSWER_SECONDS} s. See what `ssh {node} true` waits for."
        ) from error
    for line in result.stdout.decode(errors="replace").split("\n"):
        if line.startswith(_MARK):
            return _decode_answer(node, line.removeprefix(_MARK))
    raise OperatorError(_explain_failure(node, result.returncode, result.stderr.decode(errors="replace")))


def _decode_answer(node: str, answer: str) -> NodeFacts:
    ours = version("tf-actor")
    try:
        theirs = msgspec.json.decode(answer, type=_AnyRelease).version
        if theirs == ours:
            return msgspec.json.decode(answer, type=NodeFacts)
    except msgspec.MsgspecError as error:
        raise OperatorError(
            f"The answer of {node} cannot be read: {error}. Install tf-actor {ours} there."
        ) from error
    raise OperatorError(f"{node} has tf-actor {theirs[:_LONGEST_QUOTE]}. Install {ours} there, as here.")


def _explain_failure(node: str, status: int, errors: str) -> str:
    said = (
        errors.strip().rpartition("\n")[2][:_LONGEST_QUOTE].rstrip(".") or f"status {status}, and no message"
    )
    if status == _SSH_FAILED:
        return _explain_ssh_failure(node, errors, said)
    if status in _CANNOT_RUN or "No module named 'tf_actor" in errors or "No module named tf_actor" in errors:
        return (
            f"tf-actor is not found on {node} ({said}). "
            "Install it there at the same path as here, or name it with --remote-command."
        )
    return f"tf-actor failed on {node} ({said}). Install the same release there, and check --remote-command."


def _explain_ssh_failure(node: str, errors: str, said: str) -> str:
    if "IDENTIFICATION HAS CHANGED" in errors:
        return (
            f"The host key of {node} has changed. If you know why, remove the old one with `ssh-keygen -R`."
        )
    if "Host key verification failed" in errors:
        return f"The host key of {node} is unknown. Run `ssh {node}` once, and check and accept the key."
    if "Permission denied (" in errors or "Too many authentication failures" in errors:
        return f"{node} refused the login ({said}). It must need no password: run `ssh-copy-id {node}`."
    return f"ssh cannot reach {node} ({said}). Check the address, the cable, and that sshd runs there."
