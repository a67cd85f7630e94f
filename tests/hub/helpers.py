"""Helpers for the tests of publishing and serving."""

import json
import re
import socket
import time
from contextlib import closing
from http.client import HTTPConnection


def send_request(port, body=None, path="/"):
    """Return the status and decoded response of a loopback server. A body that is not bytes is sent as JSON."""
    content = body if body is None or isinstance(body, bytes) else json.dumps(body)
    with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("GET" if body is None else "POST", path, content, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def check_out(repo, directory):
    """Write a fake repository's files into `directory`, and return it."""
    for name, content in repo.files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def get_snippet(card):
    return re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout=300):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def wait_for_port(port, process):
    def is_listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(is_listening)
