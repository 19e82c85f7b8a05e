import pytest

from network.servers import KEY
from support import printed, run_ok, told

pytestmark = pytest.mark.isolated


def test_a_parent_keeps_its_list_secrets_and_connections_when_it_moves(inside, seen):
    get = "web.get('https://api.example.test', headers={'X-Key': KEY}).ok"
    run_ok(inside, f"shared = (n for n in [1]); web = requests.Session(); {get}")
    with inside.fork("moved-aside") as branch:
        assert printed(branch, "next(shared)") == "1"
        assert printed(inside, f"{get}, requests.get('https://api.example.test').ok") == "(True, True)"
        assert "unlisted" in told(inside.run("requests.get('http://unlisted.example.test')"), "network")
    assert seen[1]["headers"]["X-Key"] == KEY
