import asyncio

from kernelexec.backends.turns import Turn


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
