import asyncio

from kernelexec.backends.turns import Turn


def test_guests_pass_only_a_holder_that_shares_and_the_next_holder_waits_for_them():
    async def main():
        async def call(name, may_be_guest):
            async with turn.take(may_be_guest=may_be_guest):
                inside.append(name)
                await ends[name].wait()
                inside.remove(name)

        async def after(step):
            step()
            for _ in range(10):
                await asyncio.sleep(0)
            return inside

        turn, inside = Turn(), []
        calls = {"cell": False, "given up": True, "undo": False, "write": True, "read": True}
        ends = {name: asyncio.Event() for name in calls}
        tasks = {name: asyncio.create_task(call(name, may)) for name, may in calls.items()}
        assert await after(list) == ["cell"]
        assert await after(tasks["given up"].cancel) == ["cell"]
        assert await after(turn.share) == ["cell", "write"]
        assert await after(ends["cell"].set) == ["write"]
        assert await after(ends["write"].set) == ["undo"]
        assert await after(ends["undo"].set) == ["read"]
        assert await after(ends["read"].set) == []

    asyncio.run(main())
