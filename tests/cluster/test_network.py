"""An allow-list and secrets on a node. The cluster's network has only loopback."""

import pytest

from kernelexec import Secret
from network.servers import KEY, serving
from support import printed, told

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]

GET = "import os, urllib.request as web; print(web.urlopen('http://{}/?' + os.environ['KEY']).read())"


def test_the_node_enforces_the_list_and_the_driver_gets_its_events(open_executor):
    events = []
    with serving() as listed, serving() as other:
        own, refused = (f"127.0.0.1:{each.server_port}" for each in (listed, other))
        with (
            open_executor(network=[own], secrets={"KEY": Secret(KEY, hosts=[own])}, on_audit=events.append) as executor,
            executor.session("s") as session,
        ):
            assert "/?secret-KEY-" in printed(session, GET.format(own))
            assert refused in told(session.run(GET.format(refused)), "network")
    assert "0123456789" in listed.seen[0]["target"] and other.seen == []
    assert [event.allowed for event in events if event.kind == "network"] == [True, False]
