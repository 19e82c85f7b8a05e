import asyncio
import contextvars

import pytest

from kernelexec import NotFoundError, OptionError, ResultEvent, UnsupportedError
from support import PATIENCE, UNTIL_GO, begun, printed, run_ok

pytestmark = pytest.mark.also_remote


def test_a_job_runs_on_unattended_and_is_rejoined_at_any_event(executor, session):
    job = begun(session, "display('shown'); print(open('in').read()); x = 1", input_files={"in": "é"})
    assert job.wait(0) is None and [each.id for each in session.jobs()] == [job.id]
    seen = list(job.events(timeout=0))
    session.write_file("go", b"")
    rejoined = executor.session(session.session_id).job(job.id)
    rest = list(rejoined.events(after=len(seen)))
    assert seen + rest == list(job.events()) and "display" in [event.type for event in rest]
    result = job.wait()
    assert rest[-1] == ResultEvent(result=result) and list(job.events(after=1000)) == rest[-1:]
    assert (result.output, result.session_id) == ("begun\n'shown'\né\n", session.session_id)
    assert (session.jobs(), len(session.jobs(include_finished=True)), job.cancel()) == ([], 1, False)
    assert printed(session, "x") == "1"


def test_cancelling_stops_only_that_job(session):
    run_ok(session, "log = []")
    first, second, third = begun(session), session.submit("log.append(2)"), session.submit("log.append(3)")
    assert second.cancel() and second.wait(PATIENCE).status == "interrupted"
    assert first.wait(0) is None
    assert first.cancel() and first.wait().status == "interrupted"
    assert third.wait().status == "ok" and printed(session, "log") == "[3]"


def test_a_job_has_its_own_timeout_and_raises_what_a_call_would(session):
    assert session.submit(UNTIL_GO, timeout=0.2).wait().status == "timeout"
    with pytest.raises(UnsupportedError, match="atomic"):
        session.submit("true", "bash", atomic=True).wait()
    with pytest.raises(OptionError, match="timeout"):
        session.submit("1").wait(-1)


def test_a_job_belongs_to_its_session(executor, session):
    job = session.submit("1")
    for other, job_id in ((executor.session("nobody"), job.id), (session, "a/b")):
        with pytest.raises(NotFoundError, match="no job"):
            other.job(job_id)
    job.wait()
    executor.manager.delete(session.session_id)
    with pytest.raises(NotFoundError):
        job.wait()


@pytest.mark.executors("namespaces")
def test_closing_a_saved_session_does_not_run_its_waiting_jobs(make_executor, tmp_path):
    with make_executor(state_dir=tmp_path, preload=[]) as executor:
        session = executor.session("s")
        begun(session)
        session.submit("ran = True")
        session.close()
        assert executor.session("s").get_variable("ran", False) is False


def test_a_job_calls_its_submitters_tools(make_executor):
    user = contextvars.ContextVar("user")

    async def whoami(suffix):
        return user.get() + suffix

    def fail():
        raise KeyError("gone")

    async def main(session):
        user.set("ada")
        job = await session.submit("print(whoami('!'), whoami('?'))\nfail()")
        return [event async for event in job.events()][-1].result

    with make_executor(tools={"whoami": whoami, "fail": fail}) as executor:
        result = asyncio.run(main(executor.async_session("tools of a job")))
        assert (result.output, result.error.name) == ("ada! ada?\n", "KeyError")
        user.set("bob")
        assert executor.execute("whoami('.')")["output"] == "'bob.'\n"


def test_the_async_api(executor, session):
    async def main(session):
        job = await session.submit(UNTIL_GO)
        assert await job.wait(0) is None and [each.id for each in await session.jobs()] == [job.id]
        assert (await session.command("echo hi")).stdout == b"hi\n"
        process = await session.spawn("cat")
        await process.write("typed", close=True)
        assert (await (await session.process(process.id)).wait()).stdout == b"typed"
        assert await (await session.job(job.id)).cancel()
        assert (await job.wait()).status == "interrupted"

        command = asyncio.ensure_future(session.command("sleep 600"))
        while not (running := await session.processes()):
            await asyncio.sleep(0)
        command.cancel()
        assert (await running[0].wait(PATIENCE)).exit_code == 137

    asyncio.run(main(executor.async_session(session.session_id)))
