"""A stand-in for the Hugging Face Hub on loopback: paged listings, redirects to a signed address, byte ranges.

It serves local folders as repositories, records every request, and can be slow or faulty on demand. As the real one is
reported to, it binds a signed address to the Range that it was asked for with, and serves a card itself.
"""

import hashlib
import json
import socket
import ssl
import struct
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlencode, urlsplit

from tests.hub_writes import Written, answer_write

FAULTS = ("429", "500", "403", "reset", "stall", "cut", "cut-unannounced", "ignore-range", "wrong-range")


@dataclass
class Seen:
    kind: str  # api, resolve or cdn
    path: str
    headers: dict
    time: float
    client_port: int
    target: str  # the path and query as they were sent
    start: int = 0
    sent: int = 0
    status: int = 0


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        pass  # clients are killed on purpose


class Hub:
    def __init__(self, latency=0.0, bytes_per_second=None, page_size=1000, tls=None):
        self.latency, self.bytes_per_second, self.page_size = latency, bytes_per_second, page_size
        self.line_bytes_per_second = None  # that all connections share, where `bytes_per_second` holds for each
        self.fault = lambda seen: None  # gives one of FAULTS for a request, or None
        self.stall_seconds = 2.0
        self.token = None  # the only valid one
        self.gated = set()
        self.large_file_hash = "lfs"  # or "xet", as in a Xet V2 repository; or "oid", git's own; or None, for no hash
        self.xet_url = None  # where Xet uploads go, if not straight to the file server
        self.refusal = lambda seen: None  # gives the status and headers to answer a request with, or None
        self.links_to = None  # the host that a listing's next page names, as a mirror's does
        self.signature = 0  # raising it makes every signed address expire
        self.seen = []
        self.heads, self.commits = {}, {}
        self.hashes = {}  # by commit and name, as first told, so that a file can be damaged afterwards
        self.listings = {}  # so that a long one is not made again for each page
        self.static = {}  # paths by name, which the file server gives out as any web server does
        self.written = Written()
        self._line, self._line_is_free_at = threading.Lock(), 0.0
        self._servers = [_Server(("127.0.0.1", 0), type("Handler", (_Handler,), {"hub": self})) for _ in range(2)]
        scheme = "https" if tls else "http"
        self.url, self.cdn_url = (f"{scheme}://127.0.0.1:{server.server_port}" for server in self._servers)
        for server in self._servers:
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in self._servers:
            server.shutdown()
            server.server_close()
        self.written.close()

    def publish(self, repo, files):
        """Make a folder, or a dict of paths by name, the repository's new main. Returns the commit."""
        if isinstance(files, Path):
            files = {path.relative_to(files).as_posix(): path for path in files.rglob("*") if path.is_file()}
        commit = hashlib.sha1(f"{repo} {len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = dict(sorted(files.items()))
        self.heads[repo] = commit
        return commit

    def sha256(self, commit, name):
        path = self.commits[commit][name]
        return self.hashes.setdefault((commit, name), _sha256(path, path.stat().st_mtime_ns))

    def requests(self, *kinds):
        return [seen for seen in self.seen if seen.kind in kinds]

    @property
    def bytes_sent(self):
        return sum(seen.sent for seen in self.seen)

    @property
    def num_connections(self):
        """To the file server."""
        return len({seen.client_port for seen in self.requests("cdn")})

    def turn_on_the_line(self, num_bytes):
        """The time by which that many more will have passed."""
        with self._line:
            self._line_is_free_at = (
                max(self._line_is_free_at, time.monotonic()) + num_bytes / self.line_bytes_per_second
            )
            return self._line_is_free_at


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    hub: Hub

    def setup(self):
        super().setup()
        if isinstance(self.connection, ssl.SSLSocket):
            time.sleep(self.hub.latency)  # for the handshake's round trips

    def log_message(self, *_):
        pass

    def send_response(self, status, *_):
        self.seen.status = status
        super().send_response(status)

    def do_GET(self):
        url = urlsplit(self.path)
        self.parts, self.query = [unquote(part) for part in url.path.split("/")[1:]], parse_qs(url.query)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        kind = self.parts[0] if self.parts[0] in ("api", "cdn") else "resolve"
        self.seen = Seen(
            kind, unquote(url.path), dict(self.headers), time.monotonic(), self.client_address[1], self.path
        )
        self.hub.seen.append(self.seen)
        time.sleep(self.hub.latency)
        self.failing = self.hub.fault(self.seen)
        if refusal := self.hub.refusal(self.seen):
            self.answer(refusal[0], headers=refusal[1])
        elif self.failing == "429":
            self.answer(429, headers={"RateLimit": '"resolvers";r=0;t=1'})
        elif self.failing == "500" or (self.failing == "403" and kind == "cdn"):
            self.answer(int(self.failing))
        elif self.failing == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        elif self.parts[0] == "static":
            self.static("/".join(self.parts[1:]))
        elif self.command in ("POST", "PUT") and answer_write(self):
            pass
        elif self.parts[0] in ("v1", "v2"):  # of Xet's requests, only uploads are known
            self.answer(404)
        elif kind == "cdn":
            self.cdn(self.parts[1], "/".join(self.parts[2:]))
        else:
            self.repository([part for at, part in enumerate(self.parts) if at > 1 or part not in ("api", "datasets")])

    do_HEAD = do_POST = do_PUT = do_GET

    def answer(self, status, content=None, headers=None):
        body = b"" if content is None else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (
            {"Content-Length": len(body), "Content-Type": "application/json"} | (headers or {})
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def refuse(self, status, code):
        self.answer(status, {"error": code}, {"X-Error-Code": code} if code else {})

    def repository(self, parts):
        hub, repo = self.hub, "/".join(parts[:2])
        action, revision, *rest = parts[2:] or ["revision", "main"]
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        commit = hub.heads.get(repo) if revision == "main" else revision
        if token and token != hub.token:
            return self.refuse(401, None)
        if repo not in hub.heads or (repo in hub.written.private and not token):
            return self.refuse(404 if token else 401, "RepoNotFound")
        if commit not in hub.commits:
            return self.refuse(404, "RevisionNotFound")
        files, path = hub.commits[commit], "/".join(rest)
        if action == "revision":
            siblings = [{"rfilename": name} for name in files]
            is_private = repo in hub.written.private
            return self.answer(200, {"id": repo, "sha": commit, "private": is_private, "siblings": siblings})
        if action == "xet-write-token":
            url, expiry = hub.xet_url or hub.cdn_url, int(time.time()) + 3600
            headers = {"X-Xet-Cas-Url": url, "X-Xet-Access-Token": "s3cr3t", "X-Xet-Token-Expiration": expiry}
            return self.answer(200, {"casUrl": url, "accessToken": "s3cr3t", "exp": expiry}, headers)
        if action == "paths-info":
            wanted = parse_qs(self.body.decode()).get("paths", [])
            return self.answer(200, [entry for entry in _entries(files, "", True) if entry["path"] in wanted])
        if action == "tree":
            return self.tree(commit, path)
        if repo in hub.gated and not token:
            return self.refuse(401, "GatedRepo")
        if path not in files:
            return self.answer(404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if path == "README.md" or files[path] in hub.written.plain_files:
            return self.send_file(files[path], {"X-Repo-Commit": commit})
        signed = urlencode({"signature": f"s3cr3t{hub.signature}", "range": self.headers.get("Range", "")})
        headers = {
            "Location": f"{hub.cdn_url}/cdn/{commit}/{quote(path)}?{signed}",
            "X-Repo-Commit": commit,
            "X-Linked-Etag": f'"{hub.sha256(commit, path)}"',
            "X-Linked-Size": files[path].stat().st_size,
        }
        return self.answer(302, headers=headers)

    def tree(self, commit, folder):
        recursive = self.query.get("recursive", ["false"])[0].lower() in ("true", "1")
        if (commit, folder, recursive) not in self.hub.listings:
            self.hub.listings[commit, folder, recursive] = _entries(self.hub.commits[commit], folder, recursive)
        entries = self.hub.listings[commit, folder, recursive]
        if not entries:
            return self.refuse(404, "EntryNotFound")
        start = int(self.query.get("cursor", [0])[0])
        end, headers = start + self.hub.page_size, {}
        if end < len(entries):
            query = urlencode(self.query | {"cursor": [end]}, doseq=True)
            headers["Link"] = f'<{self.hub.links_to or self.hub.url}{urlsplit(self.path).path}?{query}>; rel="next"'
        return self.answer(200, [self.with_hash(commit, entry) for entry in entries[start:end]], headers)

    def with_hash(self, commit, entry):
        if entry["type"] != "file":
            return entry
        hub, path = self.hub, self.hub.commits[commit][entry["path"]]
        if hub.large_file_hash is None:
            return {key: value for key, value in entry.items() if key != "oid"}
        if entry["path"] == "README.md" or path in hub.written.plain_files or hub.large_file_hash == "oid":
            return entry | {"oid": hashlib.sha1(path.read_bytes()).hexdigest()}
        sha256 = hub.sha256(commit, entry["path"])
        if hub.large_file_hash == "xet":
            return entry | {"xetHash": sha256[::-1]}
        return entry | {"lfs": {"oid": sha256, "size": entry["size"], "pointerSize": 134}}

    def static(self, name):
        if name not in self.hub.static:
            return self.answer(404)
        return self.send_file(self.hub.static[name], {})

    def cdn(self, commit, name):
        if self.query.get("signature") != [f"s3cr3t{self.hub.signature}"]:
            return self.answer(403)
        if "range" in self.query and self.query["range"] != [self.headers.get("Range")]:
            return self.answer(403)
        return self.send_file(self.hub.commits[commit][name], {})

    def send_file(self, path, headers):
        size = path.stat().st_size
        status, start, end, headers = 200, 0, size, headers | {"ETag": _etag(path), "Accept-Ranges": "bytes"}
        if "Range" in self.headers and self.failing != "ignore-range":
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            start, end = (int(first), min(size, int(last or size) + 1)) if first else (max(0, size - int(last)), size)
            if start >= size:
                return self.answer(416)
            start = start // 2 if self.failing == "wrong-range" else start
            status, headers["Content-Range"] = 206, f"bytes {start}-{end - 1}/{size}"
        if self.failing != "cut-unannounced":
            headers["Content-Length"] = end - start
        self.send_response(status)
        for header, value in headers.items():
            self.send_header(header, str(value))
        self.end_headers()
        if self.failing in ("cut", "cut-unannounced", "stall"):
            end, self.close_connection = (start + end) // 2, True
        self.seen.start = start
        if self.command != "HEAD":
            self.send_bytes(path, start, end)
        if self.failing == "stall":
            time.sleep(self.hub.stall_seconds)

    def send_bytes(self, path, start, end):
        hub, began = self.hub, time.monotonic()
        step = min(1 << 20, int(min(hub.bytes_per_second or 1e9, hub.line_bytes_per_second or 1e9)) // 30)
        with path.open("rb") as file, suppress(OSError):
            file.seek(start)
            for at in range(start, end, step):
                length = min(step, end - at)
                due = hub.turn_on_the_line(length) if hub.line_bytes_per_second else began
                if hub.bytes_per_second:
                    due = max(due, began + (at + length - start) / hub.bytes_per_second)
                time.sleep(max(0, due - time.monotonic()))
                if isinstance(self.connection, ssl.SSLSocket):  # whose sendfile goes 8 kB at a time
                    self.seen.sent += self.wfile.write(file.read(length))
                else:
                    self.seen.sent += self.connection.sendfile(file, at, length)


def tls_for_loopback(authority_file):
    """A server's context, from a new authority whose certificate is written to that file."""
    import trustme

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(authority_file)
    return context


@cache
def _sha256(path, mtime_ns):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _etag(path):
    return f'"{hashlib.sha256(str(path).encode()).hexdigest()}"'


def _entries(files, folder, recursive):
    prefix = f"{folder}/" if folder else ""
    entries = {}
    for name, path in files.items():
        parts = name.removeprefix(prefix).split("/") if name.startswith(prefix) else []
        for depth in range(1, (len(parts) if recursive else min(1, len(parts))) + 1):
            entry = prefix + "/".join(parts[:depth])
            is_file = depth == len(parts)
            entries[entry] = {
                "type": "file" if is_file else "directory",
                "path": entry,
                "size": path.stat().st_size if is_file else 0,
                "oid": hashlib.sha1(entry.encode()).hexdigest(),
            }
    return list(entries.values())
