import json
import threading
import time
from urllib.parse import quote

import psutil
import pytest

from kernelexec import BuiltInCodeExecutor, Secret, background
from network.servers import KEY
from support import printed, run_ok, told, wait_until

pytestmark = pytest.mark.isolated

API = "https://api.example.test"


def test_a_secret_goes_to_its_host_alone(inside, seen):
    code = (
        "_ = requests.post(f'{}/{{KEY}}', params=dict(k=KEY), headers=dict(Authorization=f'Bearer {{KEY}}'), data=KEY)"
    )
    result = run_ok(inside, code.format(API))
    run_ok(inside, code.format("https://other.example.test"))
    own, other = seen
    assert (
        own["target"] == "/{0}?k={0}".format(quote(KEY, safe="")) and own["headers"]["Authorization"] == f"Bearer {KEY}"
    )
    assert own["body"].startswith("secret-KEY-") and told(result, "network")
    assert "0123456789" not in json.dumps(other)


def test_plain_http_gets_a_secret_only_at_a_port_that_was_named_for_it(internet, seen):
    hosts = {"BARE": "api.example.test", "TLS": "api.example.test:443", "PLAIN": "api.example.test:80"}
    secrets = {name: Secret(f"{name}-{KEY}", host) for name, host in hosts.items()}
    internet.files["/stored"] = f"BARE-{KEY}".encode()
    code = f"import os, requests; headers = {{name: os.environ[name] for name in {list(hosts)}}}\n"
    code += "requests.get('http://api.example.test/stored', headers=headers).text"
    with BuiltInCodeExecutor(network=["api.example.test"], secrets=secrets, preload=[]) as executor:
        result = run_ok(executor.session("s"), code)
    assert [name for name in hosts if KEY in seen[0]["headers"][name]] == ["PLAIN"]
    assert "secret-BARE-" in result.output and "https://" in told(result, "network")


def test_a_redirect_carries_it_to_no_other_host(inside, seen):
    run_ok(inside, f"requests.get('{API}/redirect?to=https://other.example.test/?k=' + KEY, headers=dict(A=KEY))")
    assert ["0123456789" in json.dumps(request) for request in seen] == [True, False]


def test_an_echo_is_scrubbed_however_it_is_sent(inside, seen):
    code = f"""
web = requests.Session()
for path in ('/', '/gzip', '/chunks', '/large'):
    reply = web.get({API!r} + path, params=dict(k=KEY), headers=dict(A=KEY), auth=('me', KEY))
    print(reply.json(), reply.headers)
"""
    shown = printed(inside, code)
    assert len(seen) == shown.count("'A':") == 4 and "0123456789" not in shown
    assert seen[0]["headers"]["Authorization"][14:-4] not in shown
    result = inside.run(f"requests.get('{API}/br', headers=dict(A=KEY)).status_code")
    assert result.output == "502\n" and "compressed" in told(result, "network")


def test_a_connection_that_its_host_has_given_up_is_not_used_again(inside, internet):
    internet.files["hang up"] = threading.Event()
    run_ok(inside, f"web = requests.Session(); web.get('{API}/hang-up')")
    internet.files["hang up"].set()
    wait_until(lambda: not any(each.raddr and each.raddr.port == 443 for each in psutil.Process().net_connections()))
    assert printed(inside, f"web.get('{API}').status_code") == "200"


def test_a_stream_is_not_held_back(inside):
    assert printed(inside, f"urllib.request.urlopen('{API}/events').readline()") == r"b'data: first\n'"


def test_a_host_with_a_wrong_certificate_gets_nothing(inside, seen):
    result = inside.run("requests.get('https://wrong-certificate.test', headers=dict(A=KEY)).status_code")
    assert result.output == "502\n" and "certificate" in told(result, "network") and seen == []


def test_a_sessions_secret_can_be_replaced_and_is_in_no_process_or_saved_file(internet, seen, tmp_path):
    def session(executor, value):
        return executor.session("s", secrets={"MINE": Secret(value, hosts=["api.example.test"], in_body=True)})

    post = "import os, requests; web = globals().get('web') or requests.Session()\n"
    post += f"kept = web.post('{API}', json=[os.environ['MINE']]).text"
    options = {"network": ["api.example.test"], "state_dir": tmp_path, "preload": []}
    with BuiltInCodeExecutor(**options) as executor:
        run_ok(session(executor, 'the "first" value'), post)
        run_ok(session(executor, KEY), f"""web.post('{API}', data=iter([b'["', os.environ['MINE'].encode(), b'"]']))""")
        assert KEY not in str(
            [each.as_dict(["cmdline", "environ"]) for each in psutil.Process().children(recursive=True)]
        )
        executor.session("s").hibernate()
        run_ok(executor.session("s").fork("copy"), post)
    with BuiltInCodeExecutor(**options) as executor:
        assert "MINE" in told(run_ok(executor.session("s"), post), "secrets")
        run_ok(session(executor, KEY), post)
    bodies = [json.loads(request["body"])[0] for request in seen]
    assert bodies[:3] + bodies[4:] == ['the "first" value', KEY, KEY, KEY] and bodies[3].startswith("secret-MINE-")
    assert [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()] == []


def test_a_new_secret_is_used_at_once_by_a_client_that_was_connected(internet, seen):
    def session(host):
        return executor.session("s", secrets={"MINE": Secret(KEY, hosts=[host])})

    with BuiltInCodeExecutor(network=["api.example.test", "other.example.test"], preload=[]) as executor:
        run_ok(session("other.example.test"), f"import os, requests; web = requests.Session(); web.get('{API}')")
        background.get_loop("network").call_soon_threadsafe(time.sleep, 1)  # As on a busy machine.
        run_ok(session("api.example.test"), f"web.get('{API}', headers=dict(Authorization=os.environ['MINE']))")
    assert [request["headers"].get("Authorization") for request in seen] == [None, KEY]
