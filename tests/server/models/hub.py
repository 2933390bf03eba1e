"""The part of Hugging Face's HTTP interface that a pull uses, on loopback."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

# It reads the environment once. Read during a test, that would send later pulls of real models to a closed mock.
import huggingface_hub.constants  # noqa: F401


def commit_of(files):
    return hashlib.sha1(b"".join(files.values())).hexdigest()


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        # Each repository's files, by name.
        self.repos = {}
        # The token that a gated repository needs.
        self.gated = {}
        self.requests = []
        self.downloads = []
        self.down = False
        # The files of other branches, by repository and branch.
        self.branches = {}
        # The statuses that the next requests get, by method and file. The listing's file is None.
        self.failures = {}
        # How many more times each file is sent with its end zeroed.
        self.corrupt = Counter()
        # Half of this file is sent, and the rest after `resume` is set.
        self.stall_on = None
        self.stalled, self.resume = threading.Event(), threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        route = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(?:resolve|revision)/([^/]+)(?:/(.+))?)?", urlsplit(self.path).path
        )
        if hub.down or not route:
            return self._send(503 if hub.down else 404, b"")
        repo, revision, file = (part and unquote(part) for part in route.groups())
        if statuses := hub.failures.get((self.command, file)):
            return self._send(statuses.pop(0), b"")
        if repo not in hub.repos:
            return self._send(404, b"", {"X-Error-Code": "RepoNotFound"})
        revisions = {"main": hub.repos[repo], **hub.branches.get(repo, {})}
        revisions |= {commit_of(files): files for files in revisions.values()}
        if (files := revisions.get(revision or "main")) is None:
            return self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        commit = commit_of(files)
        if not file:
            listing = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self._send(200, json.dumps(listing).encode())
        if repo in hub.gated and self.headers["Authorization"] != f"Bearer {hub.gated[repo]}":
            return self._send(401, b"", {"X-Error-Code": "GatedRepo"})
        content = files[file]
        # As on the hub, only large kinds of file have the hash of their bytes alone.
        in_git = hashlib.sha1(b"blob %d\0" % len(content) + content)
        etag = hashlib.sha256(content) if file.endswith((".gguf", ".safetensors")) else in_git
        if self.command == "GET":
            hub.downloads.append(file)
            if hub.corrupt[file] > 0:
                hub.corrupt[file] -= 1
                content = content[:-4] + bytes(4)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{etag.hexdigest()}"'}
        return self._send(200, content, headers, stall=file == hub.stall_on)

    do_HEAD = do_GET

    def _send(self, status, body, headers=None, stall=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body[: len(body) // 2])
                if stall:
                    self.server.stalled.set()
                    self.server.resume.wait(60)
                self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch, cache):
    """A hub, and an environment that points at it and keeps every download under `cache`."""
    for name in ("LLAMA_CACHE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    with MockHub() as hub:
        monkeypatch.setenv("MODEL_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
        monkeypatch.setenv("HF_HOME", str(cache / "huggingface"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.resume.set()
            hub.shutdown()
