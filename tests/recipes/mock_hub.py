"""A Hugging Face hub on loopback, which can cut a transfer short."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions, self.refs = {}, {}
        self.sizes = {}
        """By file name: the size to list, if not its own."""
        self.paths = []
        """Of every request."""
        self.sent = []
        """Each transfer's file name, first byte and length."""
        self.cuts = {}
        """By file name: the byte at which its next transfer breaks off."""
        self.hangs_at_cut = False
        """Whether the connection then stays open, until the client goes."""
        self.status_after_cut = self.refusal = None
        self.sends_ranges, self.garbles, self.lists_trees = True, False, True

    def publish(self, model, folder, branch="main"):
        paths = filter(Path.is_file, sorted(folder.rglob("*")))
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        revision = self.refs[model, branch] = hashlib.sha1(repr(files).encode()).hexdigest()
        self.revisions[model, revision] = files
        return revision

    def shards_sent(self):
        return sorted(each for each in self.sent if each[0].endswith(".safetensors"))


@contextlib.contextmanager
def running_hub():
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.paths.append(path)
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/(\w+)(?:/(.+))?)?", path)
        if not route or (route[1], "main") not in hub.refs:
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        model, kind, revision, name = route.groups()
        revision = hub.refs.get((model, revision or "main"), revision)
        if (files := hub.revisions.get((model, revision))) is None:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        if kind == "resolve":
            return self._send_file(revision, name, files[name])
        if kind == "tree" and not hub.lists_trees:
            return self._answer(404, {})
        tree = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
        siblings = [
            {"rfilename": name, "size": hub.sizes.get(name, len(data))} for name, data in files.items()
        ]
        about = {"id": model, "sha": revision, "siblings": siblings}
        return self._answer(200, {}, json.dumps(tree if kind == "tree" else about).encode())

    do_HEAD = do_GET

    def _send_file(self, revision, name, data):
        hub, headers = self.server, {"X-Repo-Commit": revision, "ETag": hashlib.sha256(data).hexdigest()}
        if self.command == "HEAD":
            return self._answer(200, headers, data, sent=0)
        if hub.refusal:
            return self._answer(hub.refusal, {})
        asked = hub.sends_ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        first, end = (int(asked[1]), int(asked[2] or len(data) - 1) + 1) if asked else (0, len(data))
        body = (data[::-1] if hub.garbles else data)[first:end]
        sent = len(body)
        if hub.cuts.get(name, end) < end:
            sent, hub.refusal = hub.cuts.pop(name) - first, hub.status_after_cut
        hub.sent.append((name, first, sent))
        return self._answer(206 if asked else 200, headers, body, sent)

    def _answer(self, status, headers, body=b"", sent=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:sent])
        if sent and sent < len(body) and self.server.hangs_at_cut:
            with contextlib.suppress(ConnectionError):
                self.rfile.read()
