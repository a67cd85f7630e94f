"""The fake Hub's model and Space repositories, which accept commits."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field

from tests.fake_hub import FakeHub, Handler

ACCOUNT, TOKEN = "ada", "hf_stand_in"
NAME = r"(?P<name>[^/]+/[^/]+)"
API = rf"/api/(?P<kind>model|space)s/{NAME}"


@dataclass
class Repo:
    """`commits` lists the paths that each commit added."""

    private: bool = False
    branches: dict[str, dict[str, bytes]] = field(default_factory=lambda: {"main": {}})
    commits: list[list[str]] = field(default_factory=list)
    hardware: str | None = None

    @property
    def files(self):
        return self.branches["main"]

    def get_head(self, branch):
        return hashlib.sha1(repr(sorted(self.branches[branch].items())).encode()).hexdigest()

    def resolve_branch(self, revision):
        return revision if revision in self.branches else {self.get_head(b): b for b in self.branches}.get(revision)


class RepositoryHandler(Handler):
    routes = (
        ("GET /api/whoami-v2", "whoami"),
        ("POST /api/repos/create", "create"),
        ("POST /api/validate-yaml", "validate"),
        (rf"GET {API}/auth-check/write", "check_write_access"),
        (rf"GET {API}(/revision/(?P<revision>.+))?", "get_repo_info"),
        (rf"GET {API}/tree/(?P<revision>[^/]+).*", "get_repo_tree"),
        (rf"PUT {API}/settings", "update_settings"),
        (rf"POST {API}/branch/(?P<branch>.+)", "create_branch"),
        (rf"POST {API}/preupload/.+", "preupload"),
        (rf"POST {API}/commit/(?P<branch>.+)", "commit"),
        (r"POST /.+\.git/info/lfs/objects/batch", "lfs_batch"),
        (r"PUT /lfs/(?P<oid>\w+)", "lfs_upload"),
        (rf"(GET|HEAD) /((?P<kind>space)s/)?{NAME}/resolve/(?P<revision>[^/]+)/(?P<path>.+)", "resolve"),
    )

    def dispatch(self, method, parts):
        needs_token = (self.command == "POST" and method != "validate") or method == "whoami"
        if needs_token and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.send({"error": "Invalid credentials"}, 401)
        if "name" in parts:
            self.repo = self.server.repos.get((parts.pop("kind") or "model", parts.pop("name")))
            if self.repo is None:
                return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if "revision" in parts:
            parts["branch"] = self.repo.resolve_branch(parts.pop("revision") or "main")
            if parts["branch"] is None:
                return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        return super().dispatch(method, parts)

    def send(self, content, status=200):
        self.reply(status, json.dumps(content).encode(), {"Content-Type": "application/json"})

    def whoami(self):
        self.send(self.server.account)

    def check_write_access(self):
        is_read_only = self.server.account["auth"]["accessToken"]["role"] == "read"
        self.send(*(({"error": "Forbidden"}, 403) if is_read_only else ({}, 200)))

    def create(self):
        request = json.loads(self.body)
        kind, name = request.get("type", "model"), f"{request['organization']}/{request['name']}"
        if request["organization"] != ACCOUNT:
            return self.send({"error": "You don't have the rights to create a model under this namespace"}, 403)
        if (kind, name) in self.server.repos:
            return self.send({"error": "You already created this repo", "url": f"{self.server.url}/{name}"}, 409)
        is_private = request.get("private") or request.get("visibility") == "private"
        self.server.repos[kind, name] = Repo(is_private, hardware=request.get("hardware"))
        return self.send({"url": f"{self.server.url}/{'spaces/' if kind == 'space' else ''}{name}"})

    def update_settings(self):
        request = json.loads(self.body)
        self.repo.private = request.get("private") or request.get("visibility") == "private"
        self.send({})

    def validate(self):
        self.send({})

    def get_repo_info(self, branch):
        siblings = [{"rfilename": path} for path in self.repo.branches[branch]]
        name = re.search(API, self.path)["name"]
        self.send(
            {"id": name, "sha": self.repo.get_head(branch), "private": bool(self.repo.private), "siblings": siblings}
        )

    def get_repo_tree(self, branch):
        files = self.repo.branches[branch].items()
        self.send([{"type": "file", "path": path, "size": len(content), "oid": "0" * 40} for path, content in files])

    def create_branch(self, branch):
        self.repo.branches[branch] = dict(self.repo.files)
        self.send({})

    def preupload(self):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith((".safetensors", ".zip")) else "regular" for path in paths}
        self.send({"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]})

    def lfs_batch(self):
        objects = json.loads(self.body)["objects"]
        links = [
            {"actions": {"upload": {"href": f"{self.server.url}/lfs/{entry['oid']}"}}} | entry for entry in objects
        ]
        self.send({"objects": links})

    def lfs_upload(self, oid):
        self.server.large_files[oid] = self.body
        self.send({})

    def commit(self, branch):
        header, *entries = map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit") not in (None, self.repo.get_head(branch)):
            return self.send({"error": "A commit has happened since"}, 412)
        files = self.repo.branches[branch]
        for entry in entries:
            value = entry["value"]
            if entry["key"] == "deletedFile":
                del files[value["path"]]
            elif entry["key"] == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        self.repo.commits.append([entry["value"]["path"] for entry in entries if entry["key"] != "deletedFile"])
        head, name = self.repo.get_head(branch), re.search(API, self.path)["name"]
        return self.send({"commitOid": head, "commitUrl": f"{self.server.url}/{name}/commit/{head}"})

    def resolve(self, branch, path):
        headers = {"X-Repo-Commit": self.repo.get_head(branch)}
        if (content := self.repo.branches[branch].get(path)) is None:
            return self.reply(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        headers |= {"ETag": f'"{hashlib.sha1(content).hexdigest()}"', "Content-Length": len(content)}
        return self.reply(200, b"" if self.command == "HEAD" else content, headers)


class RepositoryHub(FakeHub):
    """`repos` is keyed by ("model" or "space", name)."""

    def __init__(self):
        super().__init__(RepositoryHandler)
        self.repos: dict[tuple[str, str], Repo] = {}
        self.large_files: dict[str, bytes] = {}
        self.account = {"name": ACCOUNT, "isPro": False, "orgs": [], "auth": {"accessToken": {"role": "write"}}}
