"""A small Hugging Face hub on loopback, which the real client talks to with its default settings.

As on the real hub, weights are stored in Xet, so the real `hf_xet` fetches them, chunk by chunk.
"""

import base64
import hashlib
import json
import os
import re
import tempfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import hf_xet
import pytest

API = re.compile(r"/api/(model|dataset)s/([^/]+/[^/]+)(?:/(tree|revision|preupload|commit)/([^/]+)/?(.*))?")
FILE = re.compile(r"/(?:(dataset)s/)?([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")
XET = re.compile(r"/(xet-token|v1/reconstructions|xorbs)/(.*)")
LARGE = (".safetensors", ".bin", ".pt", ".npz")
CHUNK = 1 << 16


class Repo:
    def __init__(self, private):
        self.private, self.commits = private, {}
        self.commit({".gitattributes": b"\n"})

    def commit(self, files):
        self.head = hashlib.sha1(repr([len(self.commits), sorted(files)]).encode()).hexdigest()
        self.files = self.commits[self.head] = files
        return self.head


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.listed, self.sent = {}, [], []
        self.in_xet = {}  # a Xet hash to its file's path and content
        self.limited = 0  # so many further requests get a 429
        self.writable, self.mangle = True, lambda files: files

    def add(self, kind, name, files, private=False):
        """Commit files, or under each path a folder's files, and return the revision."""
        repo = self.repos.setdefault((kind, name), Repo(private))
        flat = {path: content for path, content in files.items() if isinstance(content, bytes)}
        for path, folder in files.items() - flat.items():
            found = (file for file in folder.rglob("*") if file.is_file())
            flat |= {f"{path}/{f.relative_to(folder)}".lstrip("/"): f.read_bytes() for f in found}
        return repo.commit(repo.files | flat)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, hub = urlsplit(self.path), self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if hub.limited:
            hub.limited -= 1
            return self.send(429, {}, {"Retry-After": "0"})
        if xet := XET.fullmatch(url.path):
            return self.xet(*xet.groups())
        if url.path == "/api/repos/create":
            return self.create(json.loads(body))
        if not (found := API.fullmatch(unquote(url.path)) or FILE.fullmatch(unquote(url.path))):
            return self.send(200 if url.path == "/api/validate-yaml" else 404, {})
        kind, name, action, revision, path = found.groups()
        if (repo := hub.repos.get((kind or "model", name))) is None:
            return self.send(404, {}, {"X-Error-Code": "RepoNotFound"})
        revision = repo.head if revision in (None, "main") else revision
        if (files := repo.commits.get(revision)) is None:
            return self.send(404, {}, {"X-Error-Code": "RevisionNotFound"})
        if action == "resolve":
            return self.resolve(files, path, revision)
        if action == "tree":
            return self.tree(files, path, "recursive=true" in url.query.lower())
        if action == "preupload":
            regular = {"uploadMode": "regular", "shouldIgnore": False}
            return self.send(200, {"files": [file | regular for file in json.loads(body)["files"]]})
        if action == "commit":
            return self.commit(repo, name, body)
        siblings = [{"rfilename": path} for path in files]
        return self.send(200, {"id": name, "sha": revision, "private": repo.private, "siblings": siblings})

    do_HEAD = do_POST = do_GET

    def resolve(self, files, path, revision):
        if path not in files:
            return self.send(404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": revision})
        self.server.sent += [path] * (self.command == "GET")
        headers = {"X-Repo-Commit": revision, "ETag": f'"{hashlib.sha1(files[path]).hexdigest()}"'}
        if path.endswith(LARGE):
            with tempfile.NamedTemporaryFile() as file:
                Path(file.name).write_bytes(files[path])
                xet_hash = hf_xet.hash_files([file.name])[0].hash
            self.server.in_xet[xet_hash] = path, files[path]
            headers |= {
                "X-Linked-Etag": f'"{hashlib.sha256(files[path]).hexdigest()}"',
                "X-Xet-Hash": xet_hash,
                "X-Xet-Refresh-Route": f"{self.server.url}/xet-token/{revision}",
            }
        return self.send(200, files[path], headers)

    def xet(self, action, xet_hash):
        """Each file is one block ("xorb") of uncompressed chunks, each after an 8-byte header."""
        hub = self.server
        if action == "xet-token":
            expiry = int(time.time()) + 3600
            headers = {"X-Xet-Cas-Url": hub.url, "X-Xet-Access-Token": "t", "X-Xet-Token-Expiration": expiry}
            return self.send(200, {"casUrl": hub.url, "accessToken": "t", "exp": expiry}, headers)
        path, content = hub.in_xet[xet_hash]
        chunks = [content[start : start + CHUNK] for start in range(0, len(content), CHUNK)]
        xorb = b"".join(2 * (b"\0" + len(chunk).to_bytes(3, "little")) + chunk for chunk in chunks)
        if action == "xorbs":
            hub.sent.append(path)
            return self.send(200, xorb)
        if int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0]) >= len(
            content
        ):
            return self.send(416, {})
        whole = {"start": 0, "end": len(chunks)}
        source = {"url": f"{hub.url}/xorbs/{xet_hash}", "url_range": {"start": 0, "end": len(xorb) - 1}}
        reconstruction = {
            "offset_into_first_range": 0,
            "terms": [{"hash": xet_hash, "unpacked_length": len(content), "range": whole}],
            "fetch_info": {xet_hash: [source | {"range": whole}]},
        }
        return self.send(200, reconstruction)

    def tree(self, files, folder, recursive):
        self.server.listed.append(folder + "/**" * recursive)
        prefix, entries = f"{folder}/".lstrip("/"), {}
        for path in (path for path in files if path.startswith(prefix)):
            own = path if recursive else prefix + path.removeprefix(prefix).partition("/")[0]
            oid, kind = hashlib.sha1(files[path]).hexdigest(), "file" if own == path else "directory"
            entries[own] = {"type": kind, "path": own, "size": len(files.get(own, b"")), "oid": oid}
        if not entries:
            return self.send(404, {}, {"X-Error-Code": "EntryNotFound"})
        return self.send(200, list(entries.values()))

    def create(self, asked):
        key = asked["type"], f"{asked['organization']}/{asked['name']}"
        status = 409 if key in self.server.repos else 200 if self.server.writable else 403
        if status == 200:
            self.server.repos[key] = Repo(asked.get("visibility") == "private" or bool(asked.get("private")))
        self.send(status, {"url": f"{self.server.url}/datasets/{key[1]}"})

    def commit(self, repo, name, body):
        files = dict(repo.files)
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        head = repo.commit(self.server.mangle(files))
        self.send(200, {"commitUrl": f"{self.server.url}/datasets/{name}/commit/{head}", "commitOid": head})

    def send(self, status, body, headers=None):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    def log_message(self, *_):
        """Keep test output clean."""


@contextmanager
def serving(home):
    """A hub that this process and its children use, with an empty cache in `home` and nobody's login."""
    from huggingface_hub import constants, hf_api

    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        # Whatever this machine sets, the client gets its defaults.
        for name in [name for name in os.environ if name.startswith("HF_")]:
            patch.delenv(name)
        caches = {f"HF_{name.upper()}_CACHE": str(home / name) for name in ("hub", "assets", "xet")}
        for name, value in (caches | {"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_mock"}).items():
            patch.setenv(name, value)
        defaults = {
            "HF_HUB_DISABLE_XET": False,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": constants.DEFAULT_ETAG_TIMEOUT,
            "HF_HUB_DOWNLOAD_TIMEOUT": constants.DEFAULT_DOWNLOAD_TIMEOUT,
        }
        # The library reads those variables once, when it is imported.
        address = f"{hub.url}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        for name, value in (
            caches | defaults | {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": address}
        ).items():
            patch.setattr(constants, name, value)
        patch.setattr(hf_api.api, "endpoint", hub.url)
        try:
            yield hub
        finally:
            hub.shutdown()
