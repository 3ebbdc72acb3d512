"""A Hugging Face Hub for kernel repos, in memory, on 127.0.0.1.

It answers the requests that `huggingface_hub` and `kernels` make, as their source expects.

    with LoopbackHub(tmp_path) as hub:
        hub.put("owner/repo", "v1", {"build/torch-cpu/__init__.py": b"..."})
        kernelgen.push("owner/repo", project)
        hub.files("owner/repo", "v1")

Inside the block, this process and its children use this server, a token of the user "owner", and
caches under the given folder. `hub.log_in(token)` changes the token, `hub.requests` lists what was
asked, and `hub.intercept = lambda request, apply: ...` answers in the server's place: `apply()`
gives the real response, and returning None drops the connection, as `hub.stay_silent()` does once
the block ends.

Large files go through LFS, because this server implements too little of Xet to serve them. After
`hub.use_xet()` they are uploaded through Xet, which is the real client's default.
"""

import base64
import fnmatch
import hashlib
import itertools
import json
import os
import re
import threading
from contextlib import ExitStack
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qsl, unquote, urlsplit

import yaml
from huggingface_hub import constants, hf_api, set_client_factory
from huggingface_hub.utils import _http, httpx

from kernelgen.hub.licenses import HUB_LICENSES

TOKEN = "hf_loopbackOwnerToken"
READ_ONLY_TOKEN = "hf_loopbackReadOnlyToken"
STRANGER_TOKEN = "hf_loopbackStrangerToken"
_ACCOUNTS = {
    TOKEN: ("owner", "write"),
    READ_ONLY_TOKEN: ("owner", "read"),
    STRANGER_TOKEN: ("stranger", "write"),
}


@dataclass
class Request:
    method: str
    path: str
    query: dict
    token: str | None
    body: bytes

    def __str__(self):
        return f"{self.method} {self.path}"


@dataclass
class Response:
    status: int = 200
    body: object = field(default_factory=dict)  # bytes, or else sent as JSON
    headers: dict = field(default_factory=dict)


def error(status, message, code=None, headers=None):
    sent = {"X-Error-Message": message, **({"X-Error-Code": code} if code else {})}
    return Response(status, {"error": message}, sent | (headers or {}))


def bad_gateway():
    return Response(502, b"<html><h1>502 Bad Gateway</h1></html>", {"Content-Type": "text/html"})


@dataclass
class Repo:
    id: str
    private: bool = False
    branches: dict = field(default_factory=dict)  # name: sha
    pull_requests: list = field(default_factory=list)  # shas, numbered from 1
    commits: dict = field(default_factory=dict)  # sha: {path: bytes}
    history: list = field(default_factory=list)  # (branch, sha), for every move of a branch

    def move(self, branch, sha):
        self.branches[branch] = sha
        self.history.append((branch, sha))


class _Refused(Exception):
    def __init__(self, *args):
        self.response = error(*args)


class LoopbackHub:
    def __init__(self, home):
        self.home = home
        self.repos = {}
        self.requests = []
        self.intercept = None
        self.may_create_kernels = True
        self._large_files = {}
        self._commit_numbers = itertools.count()
        self._lock = threading.RLock()
        self._closing = threading.Event()

    def __enter__(self):
        server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        server.hub = self
        self.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with ExitStack() as stack:
            stack.callback(server.server_close)
            stack.callback(server.shutdown)
            self._redirect_clients(stack)
            self._undo = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._closing.set()
        self._undo.close()

    def stay_silent(self):
        self._closing.wait()

    def use_xet(self):
        constants.HF_HUB_DISABLE_XET = False
        os.environ.update(HF_HUB_DISABLE_XET="0", HF_XET_CACHE=str(self.home / "xet"))

    def log_in(self, token):
        """Use this token from now on; None logs out."""
        os.environ["HF_TOKEN"] = token or ""

    def forget(self):
        """Back to an empty Hub that has seen no request."""
        for held in (self.repos, self.requests, self._large_files):
            held.clear()

    def create(self, repo_id, *, private=False):
        repo = self.repos[repo_id.lower()] = Repo(repo_id, private)
        repo.move("main", self._store(repo, {".gitattributes": b"*.so filter=lfs -text\n"}))
        return repo

    def repo(self, repo_id):
        return self.repos.get(repo_id.lower())

    def put(self, repo_id, branch, files):
        """Commit as someone else would, making the repo and the branch if need be. None deletes."""
        with self._lock:
            repo = self.repo(repo_id) or self.create(repo_id)
            tree = repo.commits[repo.branches.get(branch, repo.branches["main"])] | files
            repo.move(branch, self._store(repo, {p: c for p, c in tree.items() if c is not None}))

    def files(self, repo_id, branch):
        """What is on a branch, or None when there is no such branch."""
        repo = self.repo(repo_id)
        return repo.commits[repo.branches[branch]] if repo and branch in repo.branches else None

    @property
    def writes(self):
        sent = [request for request in self.requests if request.method not in ("GET", "HEAD")]
        return [request for request in sent if request.path != "/api/validate-yaml"]

    def answer(self, request):
        self.requests.append(request)
        if self.intercept:
            return self.intercept(request, lambda: self._route(request))
        return self._route(request)

    def _redirect_clients(self, stack):
        paths = {
            "HF_HUB_CACHE": str(self.home / "hub"),
            "HF_ASSETS_CACHE": str(self.home / "assets"),
            "HF_TOKEN_PATH": str(self.home / "token"),
        }
        stack.enter_context(mock.patch.dict(os.environ, paths))
        os.environ.update(HF_ENDPOINT=self.url, HF_TOKEN=TOKEN, KERNELS_CACHE=paths["HF_HUB_CACHE"])
        os.environ.update(HF_HUB_DISABLE_XET="1", HF_HUB_DISABLE_TELEMETRY="1", no_proxy="*")
        for name in (
            *("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HUGGINGFACE_CO_STAGING"),
            *("HUGGING_FACE_HUB_TOKEN", "HF_OIDC_RESOURCE", "LOCAL_KERNELS"),
        ):
            os.environ.pop(name, None)
        # huggingface_hub read its settings when it was imported.
        stack.enter_context(
            mock.patch.multiple(
                constants,
                **paths,
                ENDPOINT=self.url,
                HUGGINGFACE_CO_URL_TEMPLATE=self.url + "/{repo_id}/resolve/{revision}/{filename}",
                HF_HUB_OFFLINE=False,
                HF_HUB_DISABLE_XET=True,
                HF_HUB_DISABLE_TELEMETRY=True,
            )
        )
        stack.enter_context(mock.patch.object(hf_api.api, "endpoint", self.url))

        def stay_here(request):
            assert str(request.url).startswith(f"{self.url}/"), f"{request.url} isn't the loopback"

        hooks = {"request": [stay_here, _http.hf_request_event_hook]}
        stack.callback(set_client_factory, _http.default_client_factory)
        # There is no TLS here, and loading the certificates takes longer than most tests.
        set_client_factory(
            lambda: httpx.Client(
                event_hooks=hooks, follow_redirects=True, timeout=None, verify=False
            )
        )

    def _route(self, request):
        api, name = r"/api/kernels/([^/]+/[^/]+)", r"([^/]+)"
        routes = {
            "GET /api/whoami-v2": self._whoami,
            "GET /api/organizations/kernels-community/overview": lambda _: Response(
                body={"name": "kernels-community", "trustedKernelPublisher": True}
            ),
            "POST /api/repos/create": self._create,
            "POST /api/validate-yaml": self._validate_card,
            f"GET {api}(?:/revision/{name})?": self._info,
            f"GET {api}/refs": self._refs,
            f"GET {api}/tree/{name}(?:/(.+))?": self._tree,
            f"POST {api}/branch/{name}": self._create_branch,
            f"DELETE {api}/branch/{name}": self._delete_branch,
            f"POST {api}/preupload/{name}": self._preupload,
            f"POST {api}/commit/{name}": self._commit,
            r"POST /kernels/([^/]+/[^/]+)\.git/info/lfs/objects/batch": self._large_file_batch,
            f"GET {api}/xet-write-token/{name}": self._xet_token,
            f"POST /xet/v1/xorbs/default/{name}": self._receive_xorb,
            "POST /xet/v1/shards": lambda _: Response(body={"result": 1}),
            f"PUT /storage/{name}": self._receive_large_file,
            f"(?:GET|HEAD) /kernels/([^/]+/[^/]+)/resolve/{name}/(.+)": self._resolve,
        }
        if request.token and request.token not in _ACCOUNTS:
            return error(401, "Invalid credentials in Authorization header")
        for pattern, handle in routes.items():
            if match := re.fullmatch(pattern, str(request)):
                try:
                    with self._lock:
                        return handle(request, *(unquote(part or "") for part in match.groups()))
                except _Refused as refused:
                    return refused.response
        return error(404, "No such route")

    def _account(self, request):
        if not request.token:
            raise _Refused(401, "Invalid username or password.")
        return _ACCOUNTS[request.token]

    def _open(self, request, repo_id, *, write=False):
        repo = self.repo(repo_id)
        owner = repo_id.partition("/")[0].lower()
        if not repo or (repo.private and _ACCOUNTS.get(request.token, [None])[0] != owner):
            raise _Refused(404 if request.token else 401, "Repository not found", "RepoNotFound")
        if (
            write
            and self._account(request) != (owner, "write")
            and "create_pr" not in request.query
        ):
            raise _Refused(403, "You have read access but not the required permissions")
        return repo

    def _sha(self, repo, revision):
        pull_requests = {f"refs/pr/{n}": sha for n, sha in enumerate(repo.pull_requests, 1)}
        sha = (repo.branches | pull_requests).get(revision.removeprefix("refs/heads/"), revision)
        if sha not in repo.commits:
            raise _Refused(404, f"Invalid rev id: {revision}", "RevisionNotFound")
        return sha

    def _store(self, repo, files):
        sha = hashlib.sha1(f"{self.url} {next(self._commit_numbers)}".encode()).hexdigest()
        repo.commits[sha] = files
        return sha

    def _whoami(self, request):
        name, role = self._account(request)
        return Response(body={"name": name, "orgs": [], "auth": {"accessToken": {"role": role}}})

    def _create(self, request):
        asked = json.loads(request.body)
        owner = asked["organization"].lower()
        if asked.get("type") != "kernel":
            return error(400, "Only kernel repos live here")
        if self._account(request) != (owner, "write") or not self.may_create_kernels:
            return error(403, "You don't have the rights to create a kernel under this namespace")
        repo_id = f"{owner}/{asked['name']}"
        url = f"{self.url}/kernels/{repo_id}"
        if self.repo(repo_id):
            return Response(409, {"error": "You already created this kernel repo", "url": url})
        self.create(repo_id, private=asked.get("visibility") == "private")
        return Response(body={"url": url})

    def _validate_card(self, request):
        front = re.match(r"---\n(.*?)^---", json.loads(request.body)["content"], re.S | re.M)
        try:
            values = dict(yaml.safe_load(front[1]) or {}) if front else {}
        except (yaml.YAMLError, ValueError):
            return Response(400, {"errors": [{"message": "Invalid YAML"}]})
        if values.get("license", "other") not in HUB_LICENSES:
            return Response(400, {"errors": [{"message": '"license" must be a known licence'}]})
        if not re.fullmatch(r"[a-z0-9.-]+", values.get("license_name", "a")):
            return Response(400, {"errors": [{"message": '"license_name" has a bad character'}]})
        return Response(body={"errors": [], "warnings": []})

    def _info(self, request, repo_id, revision):
        repo = self._open(request, repo_id)
        sha = self._sha(repo, revision or "main")
        return Response(body={"id": repo.id, "private": repo.private, "sha": sha})

    def _refs(self, request, repo_id):
        repo = self._open(request, repo_id)

        def listed(kind, refs):
            return [
                {"name": str(name), "ref": f"refs/{kind}/{name}", "targetCommit": sha}
                for name, sha in refs
            ]

        refs = {"branches": listed("heads", repo.branches.items()), "converts": [], "tags": []}
        if "include_prs" in request.query:
            refs["pullRequests"] = listed("pr", enumerate(repo.pull_requests, 1))
        return Response(body=refs)

    def _tree(self, request, repo_id, revision, folder):
        repo = self._open(request, repo_id)
        prefix = f"{folder}/" if folder else ""
        entries = {}
        for path, content in sorted(repo.commits[self._sha(repo, revision)].items()):
            if path.startswith(prefix):
                for slash in re.finditer("/", path[len(prefix) :]):
                    parent = path[: len(prefix) + slash.start()]
                    entries[parent] = {"type": "directory", "path": parent, "oid": "0" * 40}
                entries[path] = _entry(path, content)
        if folder and not entries:
            return error(404, f"{folder} does not exist", "EntryNotFound")
        recursive = request.query.get("recursive", "").lower() == "true"
        return Response(
            body=[e for p, e in entries.items() if recursive or "/" not in p[len(prefix) :]]
        )

    def _create_branch(self, request, repo_id, branch):
        repo = self._open(request, repo_id, write=True)
        if branch in repo.branches:
            return error(409, f"Reference already exists: refs/heads/{branch}")
        repo.move(branch, self._sha(repo, json.loads(request.body).get("startingPoint", "main")))
        return Response()

    def _delete_branch(self, request, repo_id, branch):
        repo = self._open(request, repo_id, write=True)
        self._sha(repo, branch)
        del repo.branches[branch]
        return Response()

    def _preupload(self, request, repo_id, revision):
        repo = self._open(request, repo_id, write=True)
        tree, asked = repo.commits[self._sha(repo, revision)], json.loads(request.body)
        ignored = (asked.get("gitIgnore") or tree.get(".gitignore", b"").decode()).splitlines()
        files = [
            {
                "path": path,
                "uploadMode": "lfs" if _is_large(path) else "regular",
                "shouldIgnore": any(fnmatch.fnmatch(path, pattern) for pattern in ignored),
                "oid": _etag(path, tree[path]) if path in tree else None,
            }
            for path in (file["path"] for file in asked["files"])
        ]
        return Response(body={"files": files})

    def _large_file_batch(self, request, repo_id):
        self._open(request, repo_id)
        objects = json.loads(request.body)["objects"]
        for item in objects:
            if item["oid"] not in self._large_files:
                item["actions"] = {"upload": {"href": f"{self.url}/storage/{item['oid']}"}}
        return Response(body={"transfer": "basic", "objects": objects})

    def _receive_large_file(self, request, oid):
        if hashlib.sha256(request.body).hexdigest() != oid:
            return error(400, "The content doesn't match its hash")
        self._large_files[oid] = request.body
        return Response()

    def _xet_token(self, request, repo_id, revision):
        self._open(request, repo_id, write=True)
        token = {"accessToken": request.token, "exp": 2**32}
        return Response(body={"casUrl": f"{self.url}/xet", **token})

    def _receive_xorb(self, request, _):
        """Enough for one small file that doesn't compress: a single chunk, after its header."""
        content = request.body[8 : 8 + int.from_bytes(request.body[1:4], "little")]
        self._large_files[hashlib.sha256(content).hexdigest()] = content
        return Response(body={"was_inserted": True})

    def _commit(self, request, repo_id, branch):
        repo = self._open(request, repo_id, write=True)
        head = self._sha(repo, branch)
        tree = dict(repo.commits[head])
        for line in map(json.loads, request.body.splitlines()):
            match line["key"], line["value"]:
                case "header", value:
                    if value.get("parentCommit", head) != head:
                        return error(412, "A commit has happened since. Please refresh.")
                case "file", value:
                    tree[value["path"]] = base64.b64decode(value["content"])
                case "lfsFile", value if value["oid"] in self._large_files:
                    tree[value["path"]] = self._large_files[value["oid"]]
                case "deletedFile", value:
                    if tree.pop(value["path"], None) is None:
                        return error(404, "A file with this name doesn't exist", "EntryNotFound")
                case key, _:
                    return error(400, f"Can't apply {key}")
        sha, url = self._store(repo, tree), f"{self.url}/kernels/{repo.id}"
        made = {"commitOid": sha, "commitUrl": f"{url}/commit/{sha}"}
        if "create_pr" in request.query:
            repo.pull_requests.append(sha)
            made["pullRequestUrl"] = f"{url}/discussions/{len(repo.pull_requests)}"
        else:
            repo.move(branch, sha)
        return Response(body=made)

    def _resolve(self, request, repo_id, revision, path):
        repo = self._open(request, repo_id)
        sha = self._sha(repo, revision)
        if (content := repo.commits[sha].get(path)) is None:
            return error(404, "Entry not found", "EntryNotFound", {"X-Repo-Commit": sha})
        return Response(200, content, {"X-Repo-Commit": sha, "ETag": f'"{_etag(path, content)}"'})


def _is_large(path):
    return path.endswith(".so")


def _git_hash(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


def _etag(path, content):
    return hashlib.sha256(content).hexdigest() if _is_large(path) else _git_hash(content)


def _entry(path, content):
    entry = {"type": "file", "path": path, "size": len(content), "oid": _git_hash(content)}
    if _is_large(path):  # git holds only a pointer to it
        pointer = f"oid sha256:{_etag(path, content)}\nsize {len(content)}\n".encode()
        large = {"oid": _etag(path, content), "size": len(content), "pointerSize": len(pointer)}
        entry |= {"oid": _git_hash(pointer), "lfs": large}
    return entry


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def respond(self):
        url = urlsplit(self.path)
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, url.path, dict(parse_qsl(url.query)), token, body)
        if (response := self.server.hub.answer(request)) is None:
            self.close_connection = True
            return
        raw = isinstance(response.body, bytes)
        content = response.body if raw else json.dumps(response.body).encode()
        kind = "application/octet-stream" if raw else "application/json"
        self.send_response_only(response.status)
        headers = {"Content-Type": kind, "Content-Length": len(content), **response.headers}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = respond
