"""SRV and TXT records, from a name server that the tests run."""

import contextlib
import os
import socketserver
import ssl
import struct
import threading

import bson
import dns.message
import dns.rcode
import dns.rrset
import pytest

from kernelexec import BuiltInCodeExecutor
from kernelexec.network import name_server
from support import printed, run_ok, told

pytestmark = pytest.mark.isolated

CLUSTER, MANY = "cluster.mongo.test", "_many._tcp.example.test"
RECORDS = {
    f"_mongodb._tcp.{CLUSTER}. IN SRV": ["0 0 27017 shard.mongo.test."],
    f"{CLUSTER}. IN TXT": ['"replicaSet=atlas"'],
    f"{MANY}. IN SRV": [f"0 0 1 a-shard-with-a-long-name-{number}.example.test." for number in range(40)],
}
PING = f"import pymongo; client = pymongo.MongoClient('mongodb+srv://{CLUSTER}', serverSelectionTimeoutMS={{}})\n"
PING += "print(client.admin.command('ping')['ok'], client.options.replica_set_name)"


class Zone(socketserver.BaseRequestHandler):
    def handle(self):
        query = dns.message.from_wire(self.request[0])
        self.server.asked.append(asked := query.question[0].to_text())
        reply = dns.message.make_response(query)
        if asked in RECORDS:
            reply.answer.append(dns.rrset.from_text_list(asked.split()[0], 60, *asked.split()[1:], RECORDS[asked]))
        else:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        self.request[1].sendto(reply.to_wire(max_size=4096), self.client_address)


class Mongo(socketserver.BaseRequestHandler):
    """Says to every command that it is the primary of its set."""

    def handle(self):
        hosts = ["shard.mongo.test:27017"]
        document = bson.encode({"ok": 1, "ismaster": True, "setName": "atlas", "hosts": hosts, "maxWireVersion": 21})
        with contextlib.suppress(OSError), self.server.tls.wrap_socket(self.request, server_side=True) as client:
            reader = client.makefile("rb")
            while head := reader.read(16):
                length, number, _, operation = struct.unpack("<4i", head)
                reader.read(length - 16)
                operation, start = (2013, bytes(5)) if operation == 2013 else (1, struct.pack("<iqii", 0, 0, 0, 1))
                client.sendall(struct.pack("<4i", 16 + len(start + document), 0, number, operation) + start + document)


@contextlib.contextmanager
def running(server):
    with server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def asked(tmp_path, monkeypatch):
    """The questions that have reached the host's name server."""
    (settings := tmp_path / "resolv.conf").write_text("nameserver 127.0.8.53\nsearch search.test\n")
    monkeypatch.setattr(name_server, "RESOLVER_SETTINGS", str(settings))
    with running(socketserver.UDPServer(("127.0.8.53", 53), Zone)) as server:
        server.asked = []
        yield server.asked


@pytest.fixture(scope="module")
def executor(internet, audited):
    network = [f"{CLUSTER}:27017", "*.mongo.test:27017", MANY, "api.example.test"]
    with BuiltInCodeExecutor(network=network, on_audit=audited.append, preload=[]) as executor:
        yield executor


def test_pymongo_finds_its_cluster(executor, internet, asked, audited):
    with running(socketserver.ThreadingTCPServer(("127.0.8.2", 27017), Mongo)) as server:
        server.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        internet.authority.issue_cert("shard.mongo.test").configure_cert(server.tls)
        with executor.session("mongo") as session:
            result = run_ok(session, PING.format(60_000))
    assert result.output == "1 atlas\n" and not result.notices
    events = [(each.host, each.port, each.allowed) for each in audited if each.kind == "network"]
    assert (f"_mongodb._tcp.{CLUSTER}", None, True) in events


def test_a_result_says_what_the_list_lacks(executor, asked):
    with executor.session("no name", network=["*.mongo.test:27017"]) as session:
        assert f"exact name {CLUSTER}" in told(session.run(PING.format(60_000)), "network") and asked == []
    with executor.session("no members", network=[f"{CLUSTER}:27017"]) as session:
        code = PING.splitlines()[0].format("1, connect=True") + "\nimport time\n"
        code += "while not any(each.error for each in client.topology_description.server_descriptions().values()):\n"
        code += "    time.sleep(0.01)"
        assert "shard.mongo.test was refused" in told(session.run(code), "network")


def test_a_result_says_when_the_host_has_no_name_server(executor, monkeypatch):
    monkeypatch.setattr(name_server, "RESOLVER_SETTINGS", os.devnull)
    with executor.session("no server") as session:
        assert "name server" in told(session.run(PING.format(60_000)), "network")


def test_a_long_answer_arrives_whole(executor, asked, javascript):
    with executor.session("long") as session:
        assert printed(session, f"import dns.resolver; len(dns.resolver.resolve('{MANY}', 'SRV'))") == "40"
        code = f"console.log((await require('dns').promises.resolveSrv('{MANY}')).length)"
        assert printed(session, code, language="javascript") == "40"


def test_nothing_that_a_cell_chooses_reaches_a_name_server(executor, asked):
    refused = [
        ("data.unlisted.test", "TXT"),
        ("data.mongo.test", "TXT"),
        (f"data.{CLUSTER}", "TXT"),
        (f"_mongodb._tcp.{CLUSTER}", "TXT"),
        ("_mongodb._tcp.data.mongo.test", "SRV"),
        (f"_data._tcp.{CLUSTER}", "SRV"),
        (CLUSTER, "MX"),
        (CLUSTER, "TYPE4321"),
    ]
    code = "import dns.edns, dns.message, dns.query\nextra = [dns.edns.GenericOption(65001, b'data')]\n"
    code += "def ask(*question):\n    query = dns.message.make_query(*question, options=extra)\n"
    code += "    reply = dns.query.udp(query, '127.0.0.53', 60)\n    return len(reply.answer), int(reply.rcode())"
    with executor.session("curious") as session:
        run_ok(session, code)
        for name, kind in refused:
            result = run_ok(session, f"ask({name!r}, {kind!r})[0]")
            assert result.output == "0\n" and name in told(result, "network")
        assert (
            printed(session, "ask('CluSTer.Mongo.test', 'TXT'), ask('api.example.test', 'TXT')") == "((1, 0), (0, 3))"
        )
    assert asked == [f"{CLUSTER}. IN TXT", "api.example.test. IN TXT"]
