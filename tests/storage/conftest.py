"""A web server and a bucket on loopback, whose answers each test writes itself."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.hub import tls_for_loopback

OBJECT_HEADERS = {"ETag": '"one"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(self.path)
        self.server.respond(self)

    do_HEAD = do_PUT = do_POST = do_GET

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=None, is_chunked=False):
        self.send_response(status)
        framing = {"Transfer-Encoding": "chunked"} if is_chunked else {"Content-Length": len(body)}
        for name, value in (framing | OBJECT_HEADERS | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body) if is_chunked else body)

    def send_file(self, data, headers=None):
        if "Range" not in self.headers:
            return self.answer(200, data, headers)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        content_range = {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
        return self.answer(206, data[first : last + 1], content_range | (headers or {}))

    def send_listing(self, sizes):
        listed = "".join(
            f'<Contents><Key>{key}</Key><Size>{size}</Size><ETag>"one"</ETag>'
            "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
            for key, size in sizes.items()
        )
        self.answer(200, f"<ListBucketResult>{listed}</ListBucketResult>".encode())

    def refuse(self, status, code):
        self.answer(status, f"<Error><Code>{code}</Code></Error>".encode())


@contextmanager
def serving(tls=None):
    """Run a server. Its `respond` is called with each Request, and `seen` has the paths."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Request) as server:
        server.seen, server.respond, server.handle_error = [], lambda request: request.answer(404), lambda *_: None
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def https_server(tmp_path, monkeypatch):
    pytest.importorskip("trustme")
    with serving(tls_for_loopback(tmp_path / "ca.pem")) as server:
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        yield server


@pytest.fixture
def bucket_server(monkeypatch):
    """The endpoint of s3://, gs:// and az://, each with keys."""
    pytest.importorskip("obstore")
    with serving() as server:
        account = {"gcs_base_url": server.url, "disable_oauth": True}
        account |= dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
        monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", server.url)
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "tests")
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "dGVzdHM=")
        yield server
