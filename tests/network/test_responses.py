"""An echoed secret is scrubbed or withheld, whatever a response's headers say."""

import gzip
import socketserver
import zlib

import pytest

from kernelexec import BuiltInCodeExecutor, Secret
from network.servers import serving
from support import printed

pytestmark = pytest.mark.isolated

KEY = "pässword-0123456789"
ECHO = f"<{KEY}>".encode()
CHUNKED = "Transfer-Encoding: chunked"


def chunks(body):
    return b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"


@pytest.fixture(scope="module")
def fetch():
    class Canned(socketserver.StreamRequestHandler):
        def handle(self):
            while self.rfile.readline().strip():
                pass
            self.wfile.write(self.server.files["reply"])

    def get(headers, body):
        server.files["reply"] = "\r\n".join(["HTTP/1.1 200 OK", *headers, "", ""]).encode() + body
        code = (
            f"import http.client as web; c = web.HTTPConnection({host!r}); c.request('GET', '/'); r = c.getresponse()"
        )
        status, content = printed(executor.session("s"), f"{code}; print(r.status, r.read().hex())").split()
        return int(status), bytes.fromhex(content)

    with serving(handler=Canned) as server:
        host = f"127.0.0.1:{server.server_port}"
        with BuiltInCodeExecutor(network=[host], secrets={"KEY": Secret(KEY, host)}, preload=[]) as executor:
            yield get


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        (["Content-Encoding: gzip", "Content-Encoding: identity"], gzip.compress(ECHO, mtime=0)),
        (["content-encoding: identity , GZip"], gzip.compress(ECHO, mtime=0)),
        (["Content-Encoding: deflate", "Content-Encoding: gzip"], gzip.compress(zlib.compress(ECHO), mtime=0)),
        (["Content-Encoding: UTF-8"], ECHO),
        (["Content-Length: 0", CHUNKED], chunks(ECHO)),
        (["Content-Length: 3", CHUNKED], chunks(ECHO)),
    ],
)
def test_codings_and_framing(fetch, headers, body):
    status, content = fetch(headers, body)
    assert status == 200 and content.startswith(b"<secret-KEY-") and content.endswith(b">")


@pytest.mark.parametrize("charset", ["utf-16", "utf-16-be", "utf-32", "utf-32-be", "latin-1", "cp500", "mac-roman"])
def test_character_sets(fetch, charset):
    label = [f'Content-Type: text/plain; Charset="{charset}"'] if charset in ("cp500", "mac-roman") else []
    body = f"\n<{KEY}>".encode(charset)
    assert fetch([*label, CHUNKED], chunks(body))[1].decode(charset).startswith("\n<secret-KEY-")


@pytest.mark.parametrize(
    "headers",
    [
        ["Content-Encoding: br", "Content-Encoding: identity"],
        ["Content-Encoding: lz4"],
        ["Content-Encoding: " + ",".join(["gzip"] * 50)],
        ["Transfer-Encoding: gzip, chunked"],
        ["Transfer-Encoding: gzip", CHUNKED],
        ["Content-Type: text/plain; charset=UTF-7"],
    ],
)
def test_what_cannot_be_checked_is_withheld(fetch, headers):
    status, content = fetch(headers, chunks(ECHO))
    assert status == 502 and content.startswith(b"The sandbox did not reach")
