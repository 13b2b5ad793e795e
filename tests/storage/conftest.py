"""A stand-in for the Hub on loopback, which the real client talks to."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

TOKEN = "hf_test"


class Repository:
    def __init__(self, private):
        self.private, self.commits, self.branches = private, {}, {}
        self.commit("main", {})

    def commit(self, branch, files):
        sha = f"{len(self.commits) + 1:040x}"
        self.commits[sha] = self.commits.get(self.branches.get(branch), {}) | files
        self.branches[branch] = sha
        return sha

    def files(self, branch="main"):
        return self.commits[self.branches[branch]]


class Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        path, hub = urlsplit(self.path).path, self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append(path)
        trusted = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if path == "/api/validate-yaml":
            return self.reply({})
        if self.command == "POST" and not trusted:
            return self.refuse(401, "Unauthorized")
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            private = asked.get("private") or asked.get("visibility") == "private"
            hub.repositories.setdefault(name, Repository(private))
            return self.reply({"url": f"{hub.url}/{name}"})
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(\w+)/([^/]+)/?(.*)", path)
        repository = route and hub.repositories.get(route[1])
        if not repository or (repository.private and not trusted):
            return self.refuse(404, "RepoNotFound")
        name, action, revision, file = route.groups()
        if status := getattr(hub, "failing", {}).get(action):
            return self.refuse(status, "Busy")
        if action == "branch":
            repository.branches.setdefault(revision, repository.branches["main"])
            return self.reply({})
        sha = repository.branches.get(revision, revision)
        if sha not in repository.commits:
            return self.refuse(404, "RevisionNotFound")
        return getattr(self, action)(name, repository, sha, revision, file, body)

    do_GET = do_HEAD = do_POST = handle_request

    def preupload(self, name, repository, sha, revision, file, body):
        plan = {"uploadMode": "regular", "shouldIgnore": False}
        self.reply({"files": [{"path": f["path"]} | plan for f in json.loads(body)["files"]]})

    def commit(self, name, repository, sha, revision, file, body):
        added = [row["value"] for row in map(json.loads, body.splitlines()) if row["key"] == "file"]
        sha = repository.commit(
            revision, {f["path"]: base64.b64decode(f["content"]) for f in added}
        )
        self.reply({"commitOid": sha, "commitUrl": f"{self.server.url}/{name}/commit/{sha}"})

    def revision(self, name, repository, sha, *_):
        siblings = [{"rfilename": path} for path in repository.commits[sha]]
        self.reply({"id": name, "sha": sha, "private": repository.private, "siblings": siblings})

    def tree(self, name, repository, sha, *_):
        files = repository.commits[sha].items()
        self.reply([{"type": "file", "path": p, "size": len(d), "oid": oid(d)} for p, d in files])

    def resolve(self, name, repository, sha, revision, file, body):
        if (data := repository.commits[sha].get(file)) is None:
            return self.refuse(404, "EntryNotFound")
        return self.reply(data, headers={"X-Repo-Commit": sha, "ETag": f'"{oid(data)}"'})

    def refuse(self, status, code):
        self.reply({"error": code}, status, {"X-Error-Code": code})

    def reply(self, content, status=200, headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


def oid(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.token = f"http://127.0.0.1:{server.server_port}", TOKEN
        server.repositories, server.requests = {}, []
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        # Transformers keeps its first client, and with it the address, for all later tests.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
