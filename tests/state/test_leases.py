"""A host's lease, with a bucket in memory."""

import asyncio

import pytest

from kernelexec import StateError
from kernelexec.state.bucket import leases
from kernelexec.state.bucket.objects import Objects


def test_a_renewal_does_not_fail_with_one_that_began_before_the_bucket_came_back(monkeypatch):
    async def renew_twice():
        objects, is_asked, has_timed_out = Objects("memory:///"), asyncio.Event(), asyncio.Event()
        lease = leases.HostLease(objects, print)

        async def stay_silent(*arguments):
            is_asked.set()
            await has_timed_out.wait()
            raise StateError("no answer")

        with monkeypatch.context() as outage:
            outage.setattr(objects, "put", stay_silent)
            earlier = asyncio.create_task(lease.renew())
            await is_asked.wait()
        asyncio.get_running_loop().call_soon(has_timed_out.set)
        await lease.renew()
        assert lease.is_valid
        with pytest.raises(StateError, match="no answer"):
            await earlier

    asyncio.run(renew_twice())
