"""The servers that these tests reach. They run only under scripts/without-network."""

import contextlib
import email.policy
import gzip
import http.server
import json
import select
import socket
import threading
from urllib.parse import parse_qs, urlsplit

KEY = "sk-not/a+real=key-0123456789"


class Site(http.server.BaseHTTPRequestHandler):
    """Echoes a request as JSON, apart from a few paths. `server.seen` has each request."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = {"target": self.path, "headers": dict(self.headers), "body": body.decode()}
        self.server.seen.append(request)
        path, echo, headers = urlsplit(self.path).path, json.dumps(request).encode(), {}
        if path in self.server.files:
            echo = self.server.files[path]
            headers["Content-Type"] = "text/html" if path.endswith("/") else "text/plain"
        elif path == "/redirect":
            return self.reply(302, {"Location": parse_qs(urlsplit(self.path).query)["to"][0]}, b"")
        elif path in ("/gzip", "/br"):
            echo, headers["Content-Encoding"] = gzip.compress(echo), path[1:]
        elif path == "/large":
            echo = b" " * 2**20 + echo
        elif path == "/chunks":
            self.reply(200, {"Transfer-Encoding": "chunked"}, None)
            for byte in echo:
                self.wfile.write(b"1\r\n%c\r\n" % byte)
            return self.wfile.write(b"0\r\n\r\n")
        elif path == "/hang-up":
            self.reply(200, {}, b"")
            self.server.files["hang up"].wait(60)
            return self.reply(408, {"Connection": "close"}, b"")
        elif path == "/events":
            self.reply(200, {"Connection": "close"}, None)
            self.wfile.write(b"data: first\n\n")
            return self.rfile.read(1)
        elif own := getattr(self, "at_" + path[1:].replace("-", "_"), None):
            return own()
        return self.reply(200, headers | {"X-Echo": self.headers.get("Authorization", "")}, echo)

    do_POST = do_GET

    def at_socket(self):
        self.join(
            self.server.files["socket port"], self.raw_requestline + self.headers.as_bytes(policy=email.policy.HTTP)
        )

    def at_to_h2c(self):
        self.reply(101, {"Connection": "Upgrade", "Upgrade": "h2c"}, None)

    def at_after_the_end(self):
        self.rfile.read()
        self.reply(200, {}, self.server.files["/t.csv"])

    def at_silent(self):
        self.rfile.read()
        self.server.files["ended"].release()
        self.server.files["hang up"].wait(60)

    def at_close(self):
        """Closes the connection after a response that did not say so."""
        self.reply(200, {}, b"")
        self.close_connection = True

    def at_last(self):
        """Does the same, just as the next request arrives."""
        self.at_close()
        self.rfile.read(1)

    def join(self, port, first=b""):
        with socket.create_connection(("127.0.0.1", port)) as other:
            other.sendall(first)
            ends = {other: self.connection, self.connection: other}
            while data := (source := select.select(list(ends), [], [])[0][0]).recv(2**16):
                ends[source].sendall(data)
        self.close_connection = True

    def reply(self, status, headers, body):
        self.send_response(status)
        for name, value in (headers | ({} if body is None else {"Content-Length": len(body)})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, *_):
        pass


class Proxy(Site):
    """Answers plain requests itself, and leads each tunnel to the same port of this machine."""

    def do_CONNECT(self):
        self.server.seen.append({"target": self.path, "headers": dict(self.headers)})
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        self.join(int(self.path.rpartition(":")[2]))


@contextlib.contextmanager
def serving(port=0, handler=Site, tls=None, seen=None, files=None):
    with http.server.ThreadingHTTPServer(("0.0.0.0", port), handler) as server:
        server.seen, server.files = [] if seen is None else seen, {} if files is None else files
        server.handle_error = lambda *_: None
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
