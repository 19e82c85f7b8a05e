"""A download through an allow-list, beside a direct one, from a server on loopback."""

import contextlib
import functools
import http.server
import multiprocessing
import os
import ssl
import tempfile
from pathlib import Path
from unittest import mock

import trustme

from benchmarks.measuring import expect, in_turns, milliseconds
from benchmarks.report import by_column, print_table
from kernelexec import BuiltInCodeExecutor, Secret, Session

MEGABYTES = 512
_GET = """import urllib.request
with urllib.request.urlopen({url!r}) as reply:
    size = sum(map(len, iter(lambda: reply.read(2**20), b'')))
size"""


class _Zeros(http.server.BaseHTTPRequestHandler):
    """Sends as many megabytes as the path says."""

    def do_GET(self) -> None:
        count, piece = int(self.path[1:]), bytes(2**20)
        self.send_response(200)
        self.send_header("Content-Length", str(count << 20))
        self.end_headers()
        for _ in range(count):
            self.wfile.write(piece)

    def log_message(self, *_: object) -> None:
        pass


def main() -> None:
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with contextlib.ExitStack() as stack:
        trusted = Path(stack.enter_context(tempfile.TemporaryDirectory()), "authority.pem")
        authority.cert_pem.write_to_path(trusted)
        stack.enter_context(mock.patch.dict(os.environ, SSL_CERT_FILE=str(trusted)))
        hosts = {"http": _serve(stack, None), "https": _serve(stack, tls)}
        listed = list(hosts.values())
        executor = stack.enter_context(BuiltInCodeExecutor(network=listed))
        executor.manager.warm_up()
        sessions = {
            "direct": executor.session("direct", network=True, mounts=[trusted], env={"SSL_CERT_FILE": str(trusted)}),
            "through the list": executor.session("listed"),
            "with a secret": executor.session("secret", secrets={"KEY": Secret("not-a-real-key-0123", hosts=listed)}),
        }
        rows = {}
        for scheme, host in hosts.items():
            for label, size, rounds in ((f"{MEGABYTES} MB", MEGABYTES, 7), ("An empty reply", 0, 20)):
                url = f"{scheme}://{host}/{size}"
                measures = {name: functools.partial(_download, each, url, size) for name, each in sessions.items()}
                rows[f"{label}, {scheme.upper()} (ms)"] = in_turns(measures, rounds, pause=0.1)
    print_table("Downloads", by_column(rows))


def _serve(stack: contextlib.ExitStack, tls: ssl.SSLContext | None) -> str:
    """Starts a server in a process of its own, where it does not share the gateway's GIL."""
    with http.server.HTTPServer(("127.0.0.1", 0), _Zeros) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        stack.callback(process.join)
        stack.callback(process.kill)
        return f"127.0.0.1:{server.server_port}"


def _download(session: Session, url: str, megabytes: int) -> float:
    return milliseconds(lambda: expect(session.run(_GET.format(url=url)).output, f"{megabytes << 20}\n"))
