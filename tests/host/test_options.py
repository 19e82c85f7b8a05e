"""Nothing reaches a session ahead of the options that it was given."""

import asyncio

import pytest

from kernelexec.errors import ClosedError
from kernelexec.session.settings import SessionSettings


def test_a_jupyter_gateways_query_brings_the_options(manager):
    async def timeout_of(core):
        return core.settings.timeout()

    assert manager.session("s", timeout=7)._handle.submit(timeout_of).result() == 7


def test_a_cell_is_refused_if_its_session_is_deleted_while_it_takes_its_options(manager, monkeypatch):
    update = SessionSettings.update

    async def update_and_delete(*arguments, **options):
        await update(*arguments, **options)
        manager._handle.delete("s")
        while manager._handle.pool.find("s"):
            await asyncio.sleep(0)

    monkeypatch.setattr(SessionSettings, "update", update_and_delete)
    with pytest.raises(ClosedError):
        manager.session("s", timeout=7).run("pass")
