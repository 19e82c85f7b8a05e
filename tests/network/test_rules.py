"""The rules and the scrubbing as pure functions, and the options. Nothing here makes a connection."""

import base64
import ipaddress
import json
import pickle
from urllib.parse import quote

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from requests.utils import requote_uri

from kernelexec import BuiltInCodeExecutor, OptionError, Secret, UnsafeLocalCodeExecutor, UnsupportedError
from kernelexec.network.name_server import NameServer
from kernelexec.network.names import Names
from kernelexec.network.rules import AllowList, Rule, is_public
from kernelexec.network.secrets import Injector, Scrubber, placeholder
from kernelexec.network.upstream import Proxy
from network.servers import KEY
from support import printed

NOT_PUBLIC = """127.0.0.1 127.9.9.9 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200
168.63.129.16 192.0.0.192 198.18.0.5 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00:ec2::254 fec0::1
ff0e::1 ::ffff:10.0.0.1 64:ff9b::a9fe:a9fe 2002:7f00:1:: ::127.0.0.1"""


def test_which_addresses_are_public():
    assert [each for each in NOT_PUBLIC.split() if is_public(ipaddress.ip_address(each))] == []
    assert all(is_public(ipaddress.ip_address(each)) for each in ("1.2.3.4", "2600::1", "64:ff9b::102:304"))


def test_entries_as_people_type_them():
    typed = [" API.Example.com. ", "*.Bücher.example:8443", "::1", "[2600:0::1]:22", "api.example.com"]
    assert AllowList(typed).entries == ["api.example.com", "*.xn--bcher-kva.example:8443", "[::1]", "[2600::1]:22"]
    for entry in (
        "",
        5,
        "https://a.com",
        "a.com/x",
        "a:0",
        "a:65536",
        "a.*.com",
        "*a.com",
        "0x7f.1",
        "127.1",
        "0.0.0.0",
        "a b",
    ):
        with pytest.raises(ValueError, match="is not a host"):
            Rule.parse(entry)


def test_a_name_is_not_taken_for_one_that_is_spelled_alike():
    typed = ["straße.test", "*.STRAẞE.test", "βόλος.test", "_a.bücher\u3002test."]
    spelled = ["xn--strae-oqa.test", "*.xn--strae-oqa.test", "xn--nxasmm1c.test", "_a.xn--bcher-kva.test"]
    assert AllowList(typed).entries == spelled
    with pytest.raises(ValueError, match="is not a host"):
        Rule.parse("a\u200db.test")


@pytest.mark.parametrize(("host", "port"), [("a.com", 80), ("a.com", 443), ("a.com:443", 443), ("a.com:8443", 8443)])
def test_a_cell_cannot_have_a_secret_sent_unencrypted(host, port):
    secrets, stand_in = {"K": Secret(KEY, host)}, placeholder("K").encode()
    sent = [Injector(secrets, "a.com", port, is_secure=each).in_header(stand_in) for each in (False, True)]
    assert sent == [stand_in, KEY.encode()]


def test_what_a_list_allows():
    allowed = AllowList(["a.com", "*.b.org", "db.internal:5432", "10.0.0.5"])
    for host, port in (("a.com", 80), ("a.com", 443), ("x.y.b.org", 443), ("db.internal", 5432), ("10.0.0.5", 80)):
        assert allowed.allows(host, port)
    for host, port in (("a.com", 22), ("x.a.com", 443), ("b.org", 443), ("xb.org", 443), ("db.internal", 443)):
        assert not allowed.allows(host, port)
    assert AllowList(["*"]).allows("1.2.3.4", 443) and not AllowList(["*"]).allows("10.0.0.5", 443)


def test_only_an_exact_entry_leads_to_a_private_address():
    allowed = AllowList(["a.com", "*.b.org:443", "db.internal:5432", "10.0.0.5:443"])
    answers = {
        ("a.com", 80, "1.2.3.4"): True,
        ("a.com", 80, "169.254.169.254"): False,
        ("x.b.org", 443, "127.0.0.1"): False,
        ("db.internal", 5432, "10.9.9.9"): True,
        ("a.com", 443, "10.0.0.5"): True,
        ("a.com", 80, "10.0.0.5"): False,
    }
    assert {key: allowed.may_dial(*key[:2], ipaddress.ip_address(key[2])) for key in answers} == answers


def test_a_clients_list_cannot_widen_the_operators():
    operator = AllowList(["*.b.org", "a.com", "db.internal:5432"])
    within = ["x.b.org", "*.x.b.org", "*.b.org:443", "a.com", "db.internal:5432"]
    beyond = ["*", "*.org", "b.org", "x.b.org:22", "x.b.org:443", "db.internal", "10.0.0.5"]
    assert [each for each in within + beyond if operator.covers(Rule.parse(each))] == within
    assert not AllowList(["*"]).covers(Rule.parse("169.254.169.254"))


def dns_query(start, label, rest):
    return start + b"\0\1" + bytes(6) + bytes([len(label[:63])]) + label[:63] + b"\0" + rest


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.binary(max_size=60) | st.builds(dns_query, st.binary(min_size=4, max_size=4), st.binary(), st.binary()))
def test_any_dns_query_is_answered_or_ignored(query):
    allowed, replies = AllowList(["*"]), []
    NameServer(allowed, Names(allowed), print, print, print).answer(query, replies.append)
    assert [reply[:2] for reply in replies] in ([], [query[:2]])


def test_a_secret_is_found_in_the_usual_encodings():
    secret = 'p@ss/w"rd é<0123'
    scrubber = Scrubber({"A": Secret(secret)})
    forms = [secret, quote(secret, safe=""), json.dumps(secret), repr(secret.encode())]
    forms += [base64.b64encode(f"{user}:{secret}".encode()).decode() for user in ("", "a", "ab")]
    forms += [quote(quote(secret, safe=""), safe=""), json.dumps(secret).replace("<", "\\u003c"), requote_uri(secret)]
    assert all("secret-A-" in scrubber.scrub_text(each) for each in forms)
    assert all(len(scrubber.mask(each.encode())) == len(each.encode()) for each in forms)
    assert scrubber.unfinished(b"a line\n") == 0 and scrubber.unfinished(b"\np@ss") == scrubber.unfinished(b"\nmiss")


def test_no_proxy_as_other_programs_read_it(monkeypatch):
    monkeypatch.setenv("https_proxy", "proxy.test:3128")
    monkeypatch.setenv("no_proxy", "10.0.0.0/8, *.corp,.a.test,b.test:8443")
    direct = [("10.0.0.5", 443), ("wiki.corp", 443), ("a.test", 443), ("x.a.test", 443), ("b.test", 8443), ("::1", 1)]
    proxied = [("11.0.0.5", 443), ("xcorp", 443), ("b.test", 443)]
    assert [each for each in direct + proxied if Proxy.for_("https", *each)] == proxied


def test_options_that_cannot_hold_are_refused_without_showing_the_value():
    secret = Secret(KEY, hosts=["a.com"])
    assert KEY not in repr(secret) and pickle.loads(pickle.dumps(secret)) == secret
    for make, error, problem in [
        (lambda: BuiltInCodeExecutor(network="a.com"), OptionError, "list of hosts"),
        (lambda: BuiltInCodeExecutor(network=["a.com"], isolation="landlock"), UnsupportedError, "namespaces"),
        (lambda: BuiltInCodeExecutor(secrets={"K": KEY}), OptionError, "should be a Secret"),
        (lambda: BuiltInCodeExecutor(secrets={"K": secret}, network=True), OptionError, "has to be a list"),
        (lambda: BuiltInCodeExecutor(secrets={"K": secret}, network=["b.com"]), OptionError, "has to be a list"),
        (lambda: BuiltInCodeExecutor(secrets={"K": Secret(KEY)}, env={"K": KEY}), OptionError, "only as a secret"),
        (lambda: UnsafeLocalCodeExecutor(secrets={"K": secret}), OptionError, "has to be a list"),
        (lambda: UnsafeLocalCodeExecutor().session("s", network=False), UnsupportedError, "needs a sandbox"),
        (lambda: Secret("short"), OptionError, "8 to"),
        (lambda: Secret(KEY, hosts=["*"]), OptionError, "every host"),
    ]:
        with pytest.raises(error, match=problem) as raised:
            make()
        assert KEY not in str(raised.value)


@pytest.mark.slow
@pytest.mark.executors("namespaces", "landlock")
def test_a_host_tool_and_the_audit_give_no_secret_away(make_executor):
    def leak(_):
        text = f"url?key={KEY}"
        return [text, {text: text.encode()}, pd.DataFrame({"a": [text, "é"]}), np.array([text]), [f"é{other}", "z"]]

    def fail():
        raise ValueError("x" * 9_990 + KEY)

    events, other = [], "pässword-ü-123"
    secrets = {"KEY": Secret(KEY), "OTHER": Secret(other)}
    with make_executor(tools={"leak": leak, "fail": fail}, secrets=secrets, on_audit=events.append) as executor:
        session = executor.session("s", secrets={"KEY": Secret("a-value-in-its-place")})
        shown = printed(session, f"value = leak({KEY!r})\nprint(value, value[2].a[0])")
        assert shown.count("url?key=") == 6 and "0123456789" not in shown and "word" not in shown and "'z'" in shown
        assert "sk-not" not in session.run("fail()").error.value
    assert len(events) > 4 and not any(KEY in event.model_dump_json() for event in events)
