"""A stand-in for the Hugging Face hub on the loopback, which keeps every commit and a list of its requests."""

import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from chatflow.storage import hub as pinning


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs, self.requests = {}, {}, []
        self.api_status = self.file_status = 200
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, repository, folder, ref="main"):
        files = {file.name: file.read_bytes() for file in sorted(Path(folder).iterdir()) if file.is_file()}
        commit = hashlib.sha1(repr((repository, files)).encode()).hexdigest()
        self.commits[commit] = files
        self.refs[repository, ref] = self.refs[repository, commit] = commit
        return commit

    @property
    def api_calls(self):
        return [path for _, path in self.requests if path.startswith("/api/")]

    @property
    def downloads(self):
        return [path for method, path in self.requests if method == "GET" and "/resolve/" in path]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def only_loopback(host, *rest, look_up=socket.getaddrinfo, **options):
        assert host == "127.0.0.1"
        return look_up(host, *rest, **options)

    server = MockHub()
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_TOKEN", "hf_madeUpForTheLoopback")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setattr(pinning, "_pins", {})
    yield server
    server.shutdown()
    server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((self.command, path))
        api = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/([^/]+))?", path)
        found = api or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        if api and hub.api_status != 200:
            return self._send(hub.api_status)
        if not found or (found[1], "main") not in hub.refs:
            return self._send(404, {"X-Error-Code": "RepoNotFound"})
        if (commit := hub.refs.get((found[1], unquote(found[2] or "main")))) is None:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if api:
            info = {"id": found[1], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self._send(200, body=json.dumps(info).encode())
        if hub.file_status != 200:
            return self._send(hub.file_status, {"X-Error-Code": "GatedRepo"})
        if (body := files.get(found[3])) is None:
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self._send(200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}, body)

    do_HEAD = do_GET

    def _send(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
