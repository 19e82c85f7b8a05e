"""One host's line to the S3 server, on which a test can count bytes and bring about faults."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from soak.fleet.network import BUCKET
from soak.fleet.services import S3_PORT


class Line(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sent = 0
        self.fault = lambda request: None
        """Returns what becomes of a request: "cut", "silence", "full", "lost reply", "no conditions" or None."""
        self.is_over = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    @contextlib.contextmanager
    def failing(self, fault, when=lambda request: True):
        self.fault = lambda request: fault if when(request) else None
        try:
            yield
        finally:
            self.fault = lambda request: None

    def close(self):
        self.is_over.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client that has given up is no error."""


class _Relay(BaseHTTPRequestHandler):
    def relay(self):
        body, fault = self.rfile.read(int(self.headers.get("content-length", 0))), self.server.fault(self)
        if fault == "silence":
            self.server.is_over.wait()
        if fault in ("cut", "silence"):
            return
        if fault == "full":
            key = self.headers["authorization"].split("=")[1].split("/")[0]
            self.answer(403, {}, f"<Error><Code>QuotaExceeded</Code><Key>{key}</Key></Error>".encode())
            return
        self.server.sent += len(body)
        with contextlib.closing(http.client.HTTPConnection(BUCKET, S3_PORT)) as connection:
            connection.request(self.command, self.path, body or None, dict(self.headers))
            reply = connection.getresponse()
            content = reply.read()
        if fault == "no conditions" and reply.status == 412:
            self.answer(200, {"ETag": '"any"'}, b"")
        elif fault != "lost reply":
            kept = ("etag", "last-modified", "content-type")
            self.answer(reply.status, {name: reply.headers[name] for name in kept if name in reply.headers}, content)

    def answer(self, status, headers, content):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content), "Connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass

    do_GET = do_PUT = do_POST = do_DELETE = relay
