"""Enough of the Hugging Face Hub's HTTP interface, on loopback, for the real clients to download and upload."""

import base64
import contextlib
import hashlib
import json
import os
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "a" * 40
TOKEN = "hf_DoNotShowThisToAnybody"
_REQUEST = re.compile(r"/(?:api/)?(?:datasets/|models/)?([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?")


class _Handler(BaseHTTPRequestHandler):
    commit = COMMIT

    def log_message(self, *arguments):
        pass

    def _send(self, body, status=200, **headers):
        if self.server.is_mirror and (status == 404 or self.path.startswith("/api/")):
            self.send_response(404)
            self.send_header("Content-Length", "0")
            return self.end_headers()
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), "X_Repo_Commit": self.commit, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        return self.command == "HEAD" or self.wfile.write(body)

    def _refused(self):
        """Answers with the server's objection to this request, if it has one."""
        for part, (status, reason) in self.server.objections.items():
            if part in f"{self.command} {self.path}":
                self._send({"error": reason}, status, X_Error_Message=reason)
                return True
        return False

    def _file(self, name, content):
        if self.command == "GET" and name in self.server.dropped:
            return None  # the connection closes without an answer
        etag = f'"{hashlib.sha1(content).hexdigest()}"'
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first, end = int(wanted[1]), min(len(content), int(wanted[2] or len(content)) + 1)
            return self._send(
                content[first:end], 206, ETag=etag, Content_Range=f"bytes {first}-{end - 1}/{len(content)}"
            )
        return self._send(content, ETag=etag)

    def _entries(self, files):
        folders = {name[: slash.start()] for name in files for slash in re.finditer("/", name)}
        return [{"type": "directory", "path": name, "oid": COMMIT} for name in sorted(folders)] + [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in files.items()
        ]

    def do_GET(self):
        url = urlsplit(self.path)
        self.server.authorizations.add(self.headers.get("Authorization"))
        if self._refused():
            return None
        match = _REQUEST.fullmatch(unquote(url.path))
        repository, action, revision, path = match.groups() if match else [None] * 4
        files = self.server.repositories.get(repository)
        if files is None:
            return self._send({}, 404, X_Error_Code="RepoNotFound")
        if action == "auth-check":
            return self._send({}, self.server.refusal or 200)
        self.commit = self.server.heads.get(repository, COMMIT) if revision in (None, "main") else revision
        files = self.server.history.get((repository, self.commit), files)
        if self.commit not in (COMMIT, *self.server.heads.values()):
            return self._send({}, 404, X_Error_Code="RevisionNotFound")
        if action == "resolve" and repository in self.server.gated:
            return self._send({}, 403, X_Error_Code="GatedRepo")
        if action == "resolve":
            return self._file(path, files[path]) if path in files else self._send({}, 404, X_Error_Code="EntryNotFound")
        if action == "paths-info":
            paths = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self._send([entry for entry in self._entries(files) if entry["path"] in paths])
        if action == "tree":
            inside = re.escape(f"{path}/" * bool(path)) + (".*" if "recursive=true" in url.query.lower() else "[^/]*")
            found = [entry for entry in self._entries(files) if re.fullmatch(inside, entry["path"])]
            return self._send(found) if found or not path else self._send({}, 404, X_Error_Code="EntryNotFound")
        found = {"id": repository, "sha": COMMIT, "private": repository in self.server.private}
        return self._send(found | {"siblings": [{"rfilename": name} for name in files]})

    do_HEAD = do_GET

    def _create(self, request):
        name = f"{request['organization']}/{request['name']}"
        if name in self.server.repositories:
            return self._send({"url": f"{self.server.url}/{name}"}, 409)
        self.server.repositories[name] = {}
        if request.get("visibility") == "private" or request.get("private"):
            self.server.private.add(name)
        return self._send({"url": f"{self.server.url}/{name}"})

    def _commit(self, name, body):
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "deletedFile":
                del self.server.repositories[name][value["path"]]
            elif line["key"] != "header":
                content = self.server.large[value["oid"]] if "oid" in value else base64.b64decode(value["content"])
                self.server.repositories[name][value["path"]] = content
        return self._send({"commitUrl": f"{self.server.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT})

    def do_POST(self):
        path = urlsplit(self.path).path
        if "/paths-info/" in path:
            return self.do_GET()
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self._refused():
            return None
        if path.endswith("validate-yaml"):
            return self._send({})
        if self.server.refusal:
            return self._send({"error": "refused"}, self.server.refusal)
        if path.endswith("/create"):
            return self._create(json.loads(body))
        if "/commit/" in path:
            return self._commit(_REQUEST.fullmatch(path)[1], body)
        if "/preupload/" in path:
            modes = {f["path"]: "lfs" if f["size"] > 20_000 else "regular" for f in json.loads(body)["files"]}
            return self._send(
                {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}
            )
        objects = json.loads(body)["objects"]
        if reason := self.server.storage_error:
            return self._send({"objects": [o | {"error": {"code": 403, "message": reason}} for o in objects]})
        return self._send(
            {"objects": [o | {"actions": {"upload": {"href": f"{self.server.url}/{o['oid']}"}}} for o in objects]}
        )

    def do_PUT(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        if "uploads" not in self.server.dropped and not self._refused():
            self.server.large[self.path[1:]] = content
            self._send({})


@contextlib.contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories = {}  # id -> file name -> content
        server.gated, server.dropped, server.authorizations = set(), set(), set()
        server.private, server.large, server.refusal = set(), {}, None  # a refusal is the status of any write
        server.objections = {}  # a part of "METHOD /path" -> the status and the reason
        server.storage_error = None  # the reason for which each large file is refused
        server.heads, server.history = {}, {}  # see `push`
        server.is_mirror = False  # which lists nothing, and says no more of a missing file than 404
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.shutdown()


def push(server, repository, files):
    """Moves the repository's main branch to a second commit."""
    server.history[repository, COMMIT] = server.repositories[repository]
    server.repositories[repository], server.heads[repository] = files, "b" * 40


def use_hub(url, home, with_datasets=False):
    """For a new process: the clients read their settings when they are imported."""
    assert "huggingface_hub" not in sys.modules
    for name in [name for name in os.environ if name.startswith("HF_") or name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(HF_ENDPOINT=url, HF_HOME=str(home), HF_TOKEN=TOKEN, HF_UPDATE_DOWNLOAD_COUNTS="0")
    os.environ.update(HF_HUB_DISABLE_XET="1", HF_HUB_DISABLE_TELEMETRY="1")
    if with_datasets:
        from datasets import config

        config.USE_PARQUET_EXPORT = False  # it would ask another host
    time.sleep = lambda seconds, sleep=time.sleep: sleep(seconds / 1000)  # between retries
