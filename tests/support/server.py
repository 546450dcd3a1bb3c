"""The real `tf-actor up` as a subprocess, apart from any other server on the machine."""

import contextlib
import http.client
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
import psutil
import zmq

from tests.support import fake_worker
from tests.support.preloading import ROOT, name_in_session
from tf_actor.recipes.options import OPTIONS

COMMAND = str(Path(sys.executable).with_name("tf-actor"))
PATIENCE_SECONDS = 120
START_SECONDS = 240
"""The first start compiles the kernels."""

# A command's `environment` may include these.
SPAWNED = {"SPAWNED": "1"}
"""Its children are spawned as in production, and not forked from a preloaded process."""
FAKE_WORKER = {"FAKE_WORKER": "1"}
"""Its workers load no model."""

_SETTING_VARIABLES = {
    "TRITON_INTERPRET",
    "TF_ACTOR_RECIPE",
    "TF_ACTOR_SECRET",
    *(name for option in OPTIONS.values() for name in option.variables),
}


def wait_for(condition, what, seconds=PATIENCE_SECONDS):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value


@contextlib.contextmanager
def short_folder():
    """pytest's own folders are too deep for a socket's path."""
    with tempfile.TemporaryDirectory(prefix="tfa-", dir="/tmp") as name:
        yield Path(name)


def planted(folder):
    """The environment that puts a folder, and so its `sitecustomize`, first on a command's path."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def run_command(runtime_dir, *arguments):
    """Run `tf-actor`, where it can find only the servers of `runtime_dir`."""
    command = [COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, env=_environment(runtime_dir), capture_output=True, text=True, timeout=START_SECONDS
    )


def _environment(runtime_dir):
    inherited = {name: value for name, value in os.environ.items() if name not in _SETTING_VARIABLES}
    return inherited | {"XDG_RUNTIME_DIR": str(runtime_dir), "XDG_CONFIG_HOME": str(runtime_dir / "config")}


def live_processes(condition):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if condition(process) and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def is_worker(process):
    with contextlib.suppress(psutil.Error, OSError):
        return (
            process.name() == fake_worker.PROCESS_NAME
            or "libtorch" in Path(f"/proc/{process.pid}/maps").read_text()
        )
    return False


@contextlib.contextmanager
def running_server(
    model, *flags, environment=None, runtime_dir=None, ready=True, command="up", all_cores=False
):
    """A server on a free port. In tests it gets one thread, as more would spin on the cores of other tests."""
    if Job.fork_servers and not all_cores:
        flags = "--threads", 1, *flags
    arguments = command, "--model", model, "--port", 0, "--device", "cpu", *flags
    with running(Server, arguments, environment, runtime_dir) as server:
        if ready:
            server.wait_until_ready()
        yield server


def running_worker(*flags, environment=None, runtime_dir=None):
    return running(Job, ("worker", *flags), environment, runtime_dir)


@contextlib.contextmanager
def running(kind, arguments, environment, runtime_dir):
    """However the block ends, none of the command's processes remains."""
    with short_folder() as folder:
        job = kind(arguments, environment or {}, runtime_dir or folder, folder / "log")
        try:
            yield job
        finally:
            job.destroy()
            print(job.log)  # pytest shows it if the test failed


class Job:
    """A `tf-actor` command, as the operating system sees it."""

    fork_servers = None
    """The tests set this. Benchmarks do not, so they measure the command as it is installed."""

    def __init__(self, arguments, environment, runtime_dir, log_path, output=None, cwd=None):
        """`output` takes the log's place."""
        command, environment = self._command_for(arguments, environment)
        self.runtime_dir, self._log_path = runtime_dir, log_path
        self.socket_folder = runtime_dir / f"tf-actor-{os.getuid()}"
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)],
                env=_environment(runtime_dir) | environment,
                stdin=subprocess.DEVNULL,
                stdout=output or log,
                stderr=output or log,
                cwd=cwd,
                start_new_session=True,  # its own process group, as a shell would give it
            )

    def _command_for(self, arguments, environment):
        forked = ["preparer", "worker"] if self.fork_servers and "SPAWNED" not in environment else []
        if environment.keys() & {"PYTHONPATH", "FAKE_WORKER"} or "cuda" in arguments:
            forked = forked[:1]  # such a worker must do its own imports
        if not forked and "FAKE_WORKER" not in environment:
            return [COMMAND], environment
        path = environment.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        return [sys.executable, "-P", "-m", "tests.support.command"], environment | {
            "FORK_SERVERS": json.dumps({kind: self.fork_servers.path_for(kind) for kind in forked}),
            "PYTHONPATH": os.pathsep.join(filter(None, [path, str(ROOT)])),
        }

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_for_log(self, pattern, since=0):
        """`since` is how many characters of the log to skip."""

        def found():
            running = self.process.poll() is None
            match = re.search(pattern, self.log[since:])
            assert match or running, f"the command ended before it wrote {pattern!r}"
            return match

        return wait_for(found, f"{pattern!r} in the log", START_SECONDS)

    def processes(self):
        """Every live process that the command started, even if its parent is gone, and its own."""
        session = self.process.pid
        return live_processes(
            lambda process: os.getsid(process.pid) == session or process.name() == name_in_session(session)
        )

    def workers(self):
        return list(filter(is_worker, self.processes()))

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def wait_until_gone(self):
        """The exit status, once no process is left."""
        status = self.process.wait(PATIENCE_SECONDS)
        wait_for(lambda: not self.processes(), "the command's children to end")
        return status

    def destroy(self):
        if processes := self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        for process in processes:  # those that were forked are outside the group
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()


class Server(Job):
    def wait_until_ready(self):
        banner = self.wait_for_log(r"Admin socket: (.+)\nServing (.+) at (http://.+:(\d+)/v1)\n")
        self.admin_endpoint, self.model, self.url, self.port = *banner.groups()[:3], int(banner[4])

    # As its clients see it.

    def openai(self):
        return openai.OpenAI(base_url=self.url, api_key="none", max_retries=0, timeout=PATIENCE_SECONDS)

    def send(self, path="/v1/completions", **body):
        """Send a request without waiting for the reply."""
        return Call(self.port, path, {"model": self.model} | body)

    def health(self):
        with contextlib.closing(_connect(self.port)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status

    def command(self, *arguments):
        return run_command(self.runtime_dir, *arguments)

    def admin(self, message):
        """Ask with a plain REQ socket. Bytes go as they are, and anything else as JSON."""
        with zmq.Context() as context, context.socket(zmq.REQ) as socket:
            socket.linger, socket.rcvtimeo = 0, PATIENCE_SECONDS * 1000
            socket.connect(self.admin_endpoint)
            socket.send(message if isinstance(message, bytes) else json.dumps(message).encode())
            return socket.recv_json()

    def requests(self):
        return self.admin({"op": "list"})["requests"]

    def stats(self):
        return self.admin({"op": "stats"})["stats"]

    def wait_for_request(self, condition):
        return wait_for(lambda: next(filter(condition, self.requests()), None), "a request in that state")

    def wait_until_idle(self):
        wait_for(lambda: not self.requests(), "every request to end")


def _connect(port):
    return http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_SECONDS)


class Call(contextlib.AbstractContextManager):
    """A request on a connection of its own. Leaving the block hangs up."""

    def __init__(self, port, path, body):
        self._connection = _connect(port)
        self._connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})

    def __exit__(self, *_):
        self._connection.close()

    def events(self):
        """Read a stream to its end. A stream that is cut short raises."""
        lines = self._connection.getresponse().read().decode().split("\n")
        data = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
        return [text if text == "[DONE]" else json.loads(text) for text in data]

    def tokens(self):
        """Read a stream that asked for logprobs to a good end: each token, its logprob and its rivals."""
        *chunks, done = self.events()
        assert done == "[DONE]" and all("choices" in chunk for chunk in chunks), chunks[-1]
        parts = [chunk["choices"][0]["logprobs"] for chunk in chunks]
        columns = "tokens", "token_logprobs", "top_logprobs"
        return [row for part in parts if part for row in zip(*map(part.get, columns), strict=True)]

    def reply(self):
        """The status and body of a reply that is not streamed."""
        response = self._connection.getresponse()
        return response.status, json.load(response)


def endless_reply(**overrides):
    """The body of a request that decodes until it is stopped, as far as a test's patience goes."""
    return {"prompt": [50], "max_tokens": 8000, "ignore_eos": True, "stream": True, **_cold()} | overrides


def seeded_reply(max_tokens, **overrides):
    """The body of a request whose every token depends on its seed and on all that it has drawn before."""
    return endless_reply(max_tokens=max_tokens, seed=7, logprobs=2, frequency_penalty=0.3) | overrides


def long_prompt(**overrides):
    return {"prompt": [50] * 8000, "max_tokens": 1, "stream": True, **_cold()} | overrides


def _cold():
    return {"cache_salt": secrets.token_hex(8)}


def run_exact(server, *flags):
    result = server.command("exact", "--url", server.url, "--json", "--load-tokens", 2000, *flags)
    report = json.loads(result.stdout)
    assert (result.returncode, report["different"], report["skipped"]) == (0, 0, [])
    return report


def is_decoding(request):
    return request["state"] == "decode" and request["generated_tokens"] > 0


def is_mid_prefill(request):
    return request["state"] == "prefill" and request["prefilled_tokens"] > 0
