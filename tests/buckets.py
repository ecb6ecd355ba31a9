"""A real S3 server on loopback, which is SeaweedFS, and a relay before it that can be slow or cut answers short."""

import json
import os
import re
import shutil
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.helpers import ROOT, wait_for

KEY_ID, SECRET = "sharder-tests", "s3cr3t-of-the-tests"
OTHER_KEY_ID = "short-lived"  # it has the same secret
WEED = shutil.which("weed", path=os.pathsep.join([str(ROOT / ".venv/seaweedfs/bin"), os.environ.get("PATH", "")]))
_TWIN = 10_000  # each of its ports has a second one, that much higher


def _free_ports(count):
    """Below those that the system hands out by itself, so that none is taken meanwhile."""
    ports = []
    for port in range(12_000 + os.getpid() % 900 * 10, 22_000):
        with (
            suppress(OSError),
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(("127.0.0.1", port + _TWIN)),
        ):
            ports.append(port)
        if len(ports) == count:
            break
    return ports


def client_of(port):
    import boto3
    from botocore.config import Config

    config = Config(retries={"max_attempts": 0}, read_timeout=20, request_checksum_calculation="when_required")
    keys = {"aws_access_key_id": KEY_ID, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
    return boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", config=config, **keys)


def variables_for(port):
    return {
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
    }


@contextmanager
def s3_server(folder: Path):
    """Gives its port. It has one bucket, called tests."""
    master, volume, filer, s3 = _free_ports(4)
    keys = [{"accessKey": key_id, "secretKey": SECRET} for key_id in (KEY_ID, OTHER_KEY_ID)]
    identity = {"name": "tests", "credentials": keys, "actions": ["Admin"]}
    (folder / "keys.json").write_text(json.dumps({"identities": [identity]}))
    flags = f"""-dir={folder} -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none
        -master.port={master} -volume.port={volume} -filer.port={filer} -s3 -s3.port={s3} -s3.port.iceberg=0
        -s3.config={folder}/keys.json -master.volumeSizeLimitMB=256 -volume.max=40 -volume.minFreeSpace=0"""
    with (folder / "log").open("wb") as log:
        process = psutil.Popen([WEED, "server", *flags.split()], cwd=folder, stdout=log, stderr=subprocess.STDOUT)
    try:
        client = client_of(s3)

        def is_up():
            assert process.poll() is None, (folder / "log").read_text()[-2000:]
            with suppress(Exception):
                client.create_bucket(Bucket="tests")
            time.sleep(0.1)
            with suppress(Exception):
                return client.put_object(Bucket="tests", Key="up", Body=bytes(10_000))
            return None

        wait_for(is_up)
        yield s3
    finally:
        process.kill()
        process.wait()


class Relay:
    """Passes connections on to a port, and can be slow or faulty in both directions.

    `bytes_per_second` limits the answers of each connection. `uplink_bytes_per_second` limits the requests of all
    connections together, as a home line does. A connection's answers end after `cut()` bytes, if that gives a number.
    `upload_fault` is given the number of bytes that have gone up. It may give "cut", which closes the connection, or
    "stall", after which the connection stays open and passes nothing on. `refusal` is given the head of each request.
    It may give a status and an error code, with which the relay answers in place of the server.
    """

    def __init__(self, port, latency=0.0, bytes_per_second=None, uplink_bytes_per_second=None):
        self.cut = lambda: None
        self.upload_fault = lambda bytes_up: None
        self.refusal = lambda head: None
        self.bytes_up = self.bytes_down = 0
        self.latency, self.bytes_per_second = latency, bytes_per_second
        self.uplink_bytes_per_second = uplink_bytes_per_second
        self._uplink, self._uplink_is_free_at = threading.Lock(), 0.0
        relay = self

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
                    for each in (server, self.request):
                        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=relay._send_up, args=(self.request, server), daemon=True).start()
                    relay._send_down(server, self.request)

        self._server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
        self._server.daemon_threads, self._server.request_queue_size = True, 128
        self._server.server_bind()
        self._server.server_activate()
        self.port = self._server.server_address[1]
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def _send_up(self, client, server):
        with suppress(OSError):
            while data := client.recv(1 << 14 if self.uplink_bytes_per_second else 1 << 18):
                if data.startswith((b"GET ", b"HEAD ")):
                    time.sleep(self.latency)
                if fault := self._refuse(client, data) or self._pass_uplink(len(data)):
                    while fault == "stall" and client.recv(1 << 18):
                        pass
                    break
                server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)

    def _refuse(self, client, data):
        """Answer a request that is to be refused, and return "stall", so that the server gets none of it."""
        is_head = re.match(rb"(GET|HEAD|PUT|POST|DELETE) /", data)
        if not is_head or not (refusal := self.refusal(data.partition(b"\r\n\r\n")[0].decode())):
            return None
        body = f"<Error><Code>{refusal[1]}</Code></Error>"
        head = f"HTTP/1.1 {refusal[0]} Refused\r\nConnection: close\r\nContent-Length: {len(body)}"
        client.sendall(f"{head}\r\n\r\n{body}".encode())
        return "stall"

    def _pass_uplink(self, num_bytes):
        """Wait until the bytes have passed the shared line, and return their fault, if any."""
        with self._uplink:
            self.bytes_up += num_bytes
            fault, due = self.upload_fault(self.bytes_up), 0.0
            if rate := self.uplink_bytes_per_second:
                due = self._uplink_is_free_at = max(self._uplink_is_free_at, time.monotonic() - 0.02) + num_bytes / rate
        if (seconds := due - time.monotonic()) > 0:
            time.sleep(seconds)
        return fault

    def _send_down(self, server, client):
        left, due = self.cut(), 0.0
        while data := server.recv(1 << 18):
            if self.bytes_per_second:
                due = max(due, time.monotonic() - 0.01) + len(data) / self.bytes_per_second
                time.sleep(max(0, due - time.monotonic()))
            client.sendall(data[:left])
            self.bytes_down += len(data[:left])
            if left is not None and (left := left - len(data)) <= 0:
                break
        client.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._server.shutdown()
        self._server.server_close()
