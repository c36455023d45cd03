"""A stand-in for the Hugging Face Hub on a loopback port: the routes that the real client uses, kept in memory.

To try pushing by hand, run `python tests/support/hub_server.py` and export the variables that it prints.
"""

import argparse
import atexit
import base64
import hashlib
import json
import math
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from pathspec import GitIgnoreSpec

WRITE_TOKEN, READ_TOKEN, STRANGER_TOKEN = "hf_standinwrite", "hf_standinread", "hf_standinstranger"
ACCOUNTS = {WRITE_TOKEN: ("ada", "write"), READ_TOKEN: ("ada", "read"), STRANGER_TOKEN: ("bob", "write")}

_REPO = r"(?P<repo>[^/]+/[^/]+)"
ROUTES = {
    "whoami": r"GET /api/whoami-v2",
    "create": r"POST /api/repos/create",
    "validate": r"POST /api/validate-yaml",
    "may_write": rf"GET /api/models/{_REPO}/auth-check/write",
    "preupload": rf"POST /api/models/{_REPO}/preupload/main",
    "batch": rf"POST /{_REPO}\.git/info/lfs/objects/batch",
    "put": r"PUT /lfs/(?P<oid>\w+)",
    "commit": rf"POST /api/models/{_REPO}/commit/main",
    "xet_token": rf"GET /api/models/{_REPO}/xet-write-token/main",
    "refs": rf"GET /api/models/{_REPO}/refs",
    "large_files": rf"GET /api/models/{_REPO}/lfs-files",
    "delete": rf"POST /api/models/{_REPO}/lfs-files/batch",
    "info": rf"GET /api/models/{_REPO}(/revision/(?P<revision>[^/]+))?",
    "tree": rf"GET /api/models/{_REPO}/tree/(?P<revision>[^/]+)(/(?P<folder>.+))?",
    "resolve": rf"(GET|HEAD) /{_REPO}/resolve/(?P<revision>[^/]+)/(?P<name>.+)",
}


class Refusal(Exception):
    def __init__(self, status, message, code=None, headers=None, body=None):
        named = {"X-Error-Message": message, **({"X-Error-Code": code} if code else {}), **(headers or {})}
        self.reply = status, {"error": message} if body is None else body, named


class HangUp(Exception):
    """Close the connection with no reply."""


@dataclass
class Repo:
    private: bool
    commits: dict = field(default_factory=dict)  # from the oldest: sha -> {file name: content}
    tags: dict = field(default_factory=dict)  # name -> sha
    deleted: set = field(default_factory=set)  # the SHA-256 of large files that were deleted for good

    @property
    def large_files(self):
        """What counts towards storage: each large file of the whole history, once."""
        every = [(name, content) for files in self.commits.values() for name, content in files.items()]
        found = {sha256(content): (name, content) for name, content in every if is_large(name)}
        return {oid: file for oid, file in found.items() if oid not in self.deleted}

    @property
    def head(self):
        return next(reversed(self.commits))

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, changes):
        """None as the content deletes a file."""
        files = {**(self.files if self.commits else {}), **changes}
        self.commits[os.urandom(20).hex()] = {name: content for name, content in files.items() if content is not None}
        return self.head


def is_large(name):
    return name.endswith(".safetensors")


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def git_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class StandInHub(ThreadingHTTPServer):
    """`before[route]` and `after[route]` list functions that run, one for each request, around the route's work."""

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler, bind_and_activate=False)
        self.server_bind()
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.lock = threading.Lock()
        self._thread = None
        self.reset()

    def reset(self):
        self.repos, self.blobs, self.requests = {}, {}, []
        self.commit_quota = None  # (commits, seconds): more commits in that time are answered with 429
        self.commit_times = []
        self.storage_quota = None  # bytes of large files in a repo's history
        self.takes_gitignore = True  # whether a request's own .gitignore replaces the repo's
        self.xet_store = None  # a folder for the real Xet client
        self.before = {route: [] for route in ROUTES}
        self.after = {route: [] for route in ROUTES}

    def start(self):
        if self._thread is None:
            self.server_activate()
            self._thread = threading.Thread(target=self.serve_forever, daemon=True)
            self._thread.start()

    def add_repo(self, name, private=True, files=None):
        self.repos[name] = Repo(private)
        self.repos[name].commit({".gitattributes": b"*.safetensors filter=lfs\n", **(files or {})})
        return self.repos[name]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def serve(self):
        hub = self.server
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.user, self.role = ACCOUNTS.get(self.headers.get("Authorization", "").removeprefix("Bearer "), (None, None))
        line = f"{self.command} {unquote(urlsplit(self.path).path)}"
        try:
            for route, pattern in ROUTES.items():
                if match := re.fullmatch(pattern, line):
                    hub.requests.append(route)
                    self.interfere(hub.before[route])
                    with hub.lock:
                        status, body, headers = getattr(self, route)(**match.groupdict())
                    self.interfere(hub.after[route])
                    break
            else:
                raise Refusal(404, "no such route")
        except Refusal as refusal:
            status, body, headers = refusal.reply
        except HangUp:
            return
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        with suppress(ConnectionError):  # the client gave up waiting
            self.send_response(status)
            for name, value in {"Content-Length": len(content), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def interfere(self, faults):
        if faults:
            faults.pop(0)()

    def readable(self, name):
        repo = self.server.repos.get(name)
        if repo is None or (repo.private and self.user != name.split("/")[0]):
            raise Refusal(404 if self.user else 401, "Repository not found", "RepoNotFound")
        return repo

    def require_owner(self, namespace):
        if (self.user, self.role) != (namespace, "write"):
            raise Refusal(403 if self.user else 401, "You have no right to write here")

    def writable(self, name):
        repo = self.readable(name)
        self.require_owner(name.split("/")[0])
        return repo

    def at(self, name, revision):
        repo = self.readable(name)
        sha = repo.head if revision in (None, "main") else revision
        if sha not in repo.commits:
            raise Refusal(404, "Revision not found", "RevisionNotFound")
        return sha, repo.commits[sha]

    def whoami(self):
        if self.user is None:
            raise Refusal(401, "Invalid credentials in Authorization header")
        return 200, {"name": self.user, "auth": {"accessToken": {"role": self.role, "displayName": self.role}}}, {}

    def create(self):
        asked = json.loads(self.body)
        namespace = asked["organization"] or self.user
        self.require_owner(namespace)
        name = f"{namespace}/{asked['name']}"
        exists = name in self.server.repos
        if not exists:
            self.server.add_repo(name, private=asked.get("visibility") == "private" or asked.get("private", False))
        return 409 if exists else 200, {"url": f"{self.server.url}/{name}"}, {}

    def validate(self):
        return 200, {}, {}

    def may_write(self, repo):
        self.writable(repo)
        return 200, {}, {}

    def preupload(self, repo):
        self.writable(repo)
        asked = json.loads(self.body)
        own_rules = asked.get("gitIgnore") if self.server.takes_gitignore else None
        rules = own_rules or self.server.repos[repo].files.get(".gitignore", b"").decode()
        is_ignored = GitIgnoreSpec.from_lines(rules.splitlines()).match_file
        files = [
            {"path": name, "uploadMode": "lfs" if is_large(name) else "regular", "shouldIgnore": is_ignored(name)}
            for name in (file["path"] for file in asked["files"])
        ]
        return 200, {"files": files}, {}

    def xet_token(self, repo):
        self.writable(repo)
        url, expiry = f"local://{self.server.xet_store}", int(time.time()) + 3600
        headers = {"X-Xet-Cas-Url": url, "X-Xet-Access-Token": "local", "X-Xet-Token-Expiration": expiry}
        return 200, {"casUrl": url, "accessToken": "local", "exp": expiry}, headers

    def refs(self, repo):
        def listed(kind, targets):
            return [{"name": name, "ref": f"refs/{kind}/{name}", "targetCommit": sha} for name, sha in targets.items()]

        found = self.readable(repo)
        refs = {"branches": listed("heads", {"main": found.head}), "tags": listed("tags", found.tags), "converts": []}
        return 200, refs, {}

    def large_files(self, repo):
        files = [
            {"fileOid": oid, "oid": git_id(content), "filename": name, "size": len(content)}
            for oid, (name, content) in self.writable(repo).large_files.items()
        ]
        return 200, [file | {"pushedAt": "2025-01-01T00:00:00.000Z"} for file in files], {}

    def delete(self, repo):
        for oid in json.loads(self.body)["deletions"]["sha"]:
            self.writable(repo).deleted.add(oid)
            self.server.blobs.pop(oid, None)
        return 200, {}, {}

    def enforce_quotas(self, repo, changes):
        hub = self.server
        if hub.storage_quota is not None:
            stored = {content for _, content in repo.large_files.values()}
            stored |= {content for name, content in changes.items() if content and is_large(name)}
            if sum(map(len, stored)) > hub.storage_quota:
                raise Refusal(403, "Private repository storage limit reached")
        if hub.commit_quota is not None:
            count, seconds = hub.commit_quota
            if len(hub.commit_times) >= count and (wait := hub.commit_times[-count] + seconds - time.time()) > 0:
                raise Refusal(429, "Too many commits", headers={"Retry-After": str(math.ceil(wait))})
        hub.commit_times.append(time.time())

    def batch(self, repo):
        self.writable(repo)
        objects = json.loads(self.body)["objects"]
        for entry in objects:
            if entry["oid"] not in self.server.blobs:
                entry["actions"] = {"upload": {"href": f"{self.server.url}/lfs/{entry['oid']}"}}
        return 200, {"objects": objects}, {}

    def put(self, oid):
        if sha256(self.body) != oid:
            raise Refusal(400, "The content does not match its checksum")
        self.server.blobs[oid] = self.body
        return 200, {}, {}

    def commit(self, repo):
        target, changes = self.writable(repo), {}
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header":
                if value.get("parentCommit", target.head) != target.head:
                    raise Refusal(412, "A commit has happened since")
            elif kind == "file":
                changes[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile" and value["oid"] in self.server.blobs:
                changes[value["path"]] = self.server.blobs[value["oid"]]
            elif kind == "lfsFile" and self.server.xet_store:  # its content is in that store, which is not read here
                changes[value["path"]] = f"xet {value['oid']}".encode()
            elif kind == "deletedFile" and value["path"] in target.files:
                changes[value["path"]] = None
            else:
                raise Refusal(404, "A file with this name doesn't exist", "EntryNotFound")
        self.enforce_quotas(target, changes)
        target.deleted -= {sha256(content) for content in changes.values() if content}
        sha = target.commit(changes)
        return 200, {"commitUrl": f"{self.server.url}/{repo}/commit/{sha}", "commitOid": sha}, {}

    def info(self, repo, revision):
        sha, files = self.at(repo, revision)
        siblings = [{"rfilename": name} for name in files]
        return 200, {"id": repo, "sha": sha, "private": self.server.repos[repo].private, "siblings": siblings}, {}

    def tree(self, repo, revision, folder):
        entries = []
        for name, content in self.at(repo, revision)[1].items():
            if folder is None or name.startswith(f"{folder}/"):
                entries.append({"type": "file", "path": name, "size": len(content), "oid": git_id(content)})
                if is_large(name):
                    entries[-1]["lfs"] = {"oid": sha256(content), "size": len(content), "pointerSize": 130}
        if not entries:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        return 200, entries, {}

    def resolve(self, repo, revision, name):
        sha, files = self.at(repo, revision)
        if name not in files or sha256(files[name]) in self.server.repos[repo].deleted:
            raise Refusal(404, "Entry not found", "EntryNotFound", {"X-Repo-Commit": sha})
        tag = sha256(files[name]) if is_large(name) else git_id(files[name])
        return 200, files[name], {"ETag": f'"{tag}"', "X-Repo-Commit": sha}


def client_variables(hub, home):
    return {"HF_ENDPOINT": hub.url, "HF_HOME": home, "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@cache
def reserve():
    """Point this process and its children at a stand-in, which refuses connections until it is started."""
    assert "huggingface_hub.constants" not in sys.modules, "too late: the client reads its variables when imported"
    hub, home = StandInHub(), tempfile.mkdtemp(prefix="hf-home-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    hub.user_environment = dict(os.environ)
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_OFFLINE")):
            del os.environ[name]
    os.environ.update(client_variables(hub, home), no_proxy="127.0.0.1", NO_PROXY="127.0.0.1")
    return hub


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=0, help="default: a free one")
    hub = StandInHub(parser.parse_args().port)
    hub.server_activate()
    with tempfile.TemporaryDirectory(prefix="hf-home-") as home, suppress(KeyboardInterrupt):
        for name, value in {**client_variables(hub, home), "HF_TOKEN": WRITE_TOKEN}.items():
            print(f"export {name}={value}")
        print("# The token may write to ada/ANYTHING. Ctrl-C stops the server and forgets its repos.", flush=True)
        hub.serve_forever()


if __name__ == "__main__":
    main()
