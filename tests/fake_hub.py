"""A fake Hugging Face Hub on the loopback address, which serves datasets from directories."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import unquote, urlsplit

import pytest

COMMIT = "5eed" * 10
DATASET = r"(?P<dataset>[^/]+/[^/]+)"


class FakeHub(ThreadingHTTPServer):
    """`requests` logs each request as (path, first byte of its range).

    `faults` maps a path substring to the responses to its next requests: a status code, "cut" for a truncated
    body, "hang up" for a closed connection, or None for the normal response.
    """

    def __init__(self, handler=None):
        super().__init__(("127.0.0.1", 0), handler or Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.datasets: dict[str, Path] = {}
        self.private: set[str] = set()
        self.faults: dict[str, list[int | str]] = {}
        self.requests: list[tuple[str, int]] = []


@contextmanager
def serve_fake_hub(server_class=FakeHub):
    """Run a fake Hub, and point this process and its subprocesses at it."""
    from huggingface_hub import HfFileSystem, constants

    with server_class() as hub, TemporaryDirectory() as cache_directory, pytest.MonkeyPatch.context() as patch:
        for name, value in {"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_stand_in", "HF_HUB_DISABLE_XET": "1"}.items():
            patch.setenv(name, value)
        patch.delenv("HF_HUB_OFFLINE", raising=False)
        # The libraries read the environment only when they are imported.
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_ASSETS_CACHE", cache_directory)
        # transformers caches a client, with the endpoint at the time of its first use.
        patch.setattr("transformers.utils.hub._hf_api", None)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            HfFileSystem.clear_instance_cache()


class Handler(BaseHTTPRequestHandler):
    # Maps a request's method and path to the handler method, which receives the named groups.
    routes = (
        (rf"GET /api/datasets/{DATASET}(/revision/[^/]+)?", "info"),
        (rf"GET /api/datasets/{DATASET}/tree/[^/]+/?(?P<path>.*)", "tree"),
        (rf"(?:GET|HEAD) /datasets/{DATASET}/resolve/[^/]+/(?P<path>.+)", "download"),
    )

    def handle_request(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.first = int(re.match(r"bytes=(\d+)", self.headers.get("Range", "bytes=0"))[1])
        hub.requests.append((path, self.first))
        pending = (responses for substring, responses in hub.faults.items() if substring in path and responses)
        self.fault = next(pending, [None]).pop(0)
        if self.fault == "hang up":
            return None
        if isinstance(self.fault, int):
            return self.reply(self.fault, b"{}")
        for pattern, method in self.routes:
            if match := re.fullmatch(pattern, f"{self.command} {path}"):
                parts = match.groupdict()
                if "dataset" not in parts or parts["dataset"] in hub.datasets:
                    return self.dispatch(method, parts)
        return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def dispatch(self, method, parts):
        return getattr(self, method)(**parts)

    def info(self, dataset):
        info = {"id": dataset, "sha": COMMIT, "private": dataset in self.server.private}
        self.reply(200, json.dumps(info).encode())

    def tree(self, dataset, path):
        root = self.server.datasets[dataset]
        recursive = "recursive=true" in self.path.lower()
        entries = [
            {
                "type": "file" if entry.is_file() else "directory",
                "path": entry.relative_to(root).as_posix(),
                "size": entry.stat().st_size,
                "oid": hashlib.sha1(entry.read_bytes() if entry.is_file() else b"").hexdigest(),
            }
            for entry in sorted((root / path).glob("**/*" if recursive else "*"))
        ]
        self.reply(200, json.dumps(entries).encode())

    def download(self, dataset, path):
        content = (self.server.datasets[dataset] / path).read_bytes()
        range_header = {"Content-Range": f"bytes {self.first}-{len(content) - 1}/{len(content)}"}
        headers = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"', "X-Repo-Commit": COMMIT}
        self.reply(*((206, content[self.first :], headers | range_header) if self.first else (200, content, headers)))

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if self.fault == "cut" else body)

    def log_message(self, *_):
        pass
