import asyncio

import pytest

from kernelexec import background
from kernelexec.backends.targets import Target
from kernelexec.backends.turns import Turn
from kernelexec.remote import service
from support import PATIENCE


def test_guests_pass_only_a_holder_that_shares_and_no_barrier():
    async def main():
        async def call(name, access):
            async with turn.take(access):
                inside.append(name)
                await ends[name].wait()
                inside.remove(name)

        async def after(step):
            step()
            for _ in range(10):
                await asyncio.sleep(0)
            return inside

        turn, inside = Turn(), []
        calls = {"cell": "in_turn", "given up": "beside_cell", "query": "in_turn", "write": "beside_cell"}
        calls |= {"undo": "barrier", "read": "beside_cell"}
        ends = {name: asyncio.Event() for name in calls}
        tasks = {name: asyncio.create_task(call(name, may)) for name, may in calls.items()}
        assert await after(list) == ["cell"]
        assert await after(tasks["given up"].cancel) == ["cell"]
        assert await after(turn.share) == ["cell", "write"]
        assert await after(ends["write"].set) == ["cell"]
        assert await after(ends["cell"].set) == ["query"]
        assert await after(ends["query"].set) == ["undo"]
        assert await after(ends["undo"].set) == ["read"]
        assert await after(ends["read"].set) == []

    asyncio.run(main())


class Client(service.ServicePool):
    keeps_sessions = True
    describe = close = None

    def _make_session(self, session_id):
        return object()


@pytest.mark.parametrize(("access", "order"), [("in_turn", ["write", "long"]), ("barrier", ["long", "write"])])
def test_a_clients_file_call_passes_a_long_call_unless_that_is_a_barrier(monkeypatch, access, order):
    async def long(_):
        for _ in range(20):
            await asyncio.sleep(0)
        ended.append("long")

    async def write(_):
        ended.append("write")

    async def main():
        await asyncio.gather(
            client.use(Target("s"), long, access=access), client.use(Target("s"), write, access="beside_cell")
        )

    monkeypatch.setattr(service, "_ARRIVAL_SECONDS", 0)
    client, ended = Client(None), []
    background.submit(main()).result(PATIENCE)
    assert ended == order
