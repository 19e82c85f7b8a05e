"""Nothing reaches a session ahead of the options that it was given."""

import asyncio

import pytest

from kernelexec.api.handles import SessionHandle
from kernelexec.backends.cell import Cell
from kernelexec.backends.targets import OwnOptions, Target
from kernelexec.errors import ClosedError
from kernelexec.operations.jobs import Submit
from kernelexec.platforms.sandbox_options import SessionOptions
from kernelexec.session.settings import SessionSettings


def timeout_of(session):
    async def read(core):
        return core.settings.timeout()

    return session._handle.submit(read).result()


def test_a_jupyter_gateways_query_brings_the_options(manager):
    assert timeout_of(manager.session("s", timeout=7)) == 7


def test_a_clients_job_keeps_its_options_if_another_client_deletes_the_session_as_it_arrives(manager, monkeypatch):
    from_request = Cell.from_request
    monkeypatch.setattr(Cell, "from_request", lambda *arguments: manager.delete("s") and from_request(*arguments))
    request = SessionHandle(manager._handle, Target("s", options=OwnOptions(SessionOptions(timeout=7))))
    job = request.perform(Submit(code="pass")).result()
    assert manager.session("s").job(job.id).wait().status == "ok"
    assert timeout_of(manager.session("s")) == 7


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
