"""The code tool, for cells that take longer than its timeout or than its client will wait."""

import asyncio

import jsonschema
import pytest

from kernelexec import CodeTool
from support import HANG, UNTIL_GO

pytestmark = pytest.mark.executors("namespaces")


def test_the_schema_has_the_new_arguments_only_if_they_are_asked_for(executor):
    plain = CodeTool(executor)
    assert list(plain.parameters["properties"]) == ["code", "language"]
    assert "without 'timeout'" in plain.run({"code": "1", "timeout": 5}).text
    schema = CodeTool(executor, max_timeout=60, answer_after=5).parameters
    for arguments in ({"code": "1", "timeout": 9}, {"action": "wait"}):
        jsonschema.validate(arguments, schema)


def test_the_model_chooses_a_timeout_under_the_cap(executor, session):
    tool = CodeTool(executor, session_id=session.session_id, max_timeout=60)
    assert tool.run({"code": HANG, "timeout": 0.2}).result.status == "timeout"
    for timeout in (61, 0, "5", True):
        assert "up to 60" in tool.run({"code": "1", "timeout": timeout}).text


def test_the_model_waits_for_a_running_cell_or_stops_it(executor, session):
    def until(arguments, text):
        while text not in (reply := tool.run(arguments)).text:
            assert reply.is_running and not reply.is_error
            arguments = {"action": "wait"}
        return reply

    tool = CodeTool(executor, session_id=session.session_id, answer_after=0.2)
    assert "No code is running" in tool.run({"action": "wait"}).text
    assert until({"code": UNTIL_GO + "print('done')"}, "begun").is_running
    assert "begun" not in tool(action="wait")
    refused = tool.run({"code": "x = 1"})
    assert refused.is_error and "was not run" in refused.text
    session.write_file("go", "")
    assert until({"action": "wait"}, "done").text.count("begun") <= 1

    session.delete_file("go")
    until({"code": UNTIL_GO}, "begun")
    other_worker = CodeTool(executor, session_id=session.session_id, answer_after=30)
    assert asyncio.run(other_worker.arun({"action": "stop"})).result.status == "interrupted"


def test_a_result_that_the_model_never_asked_for_comes_with_the_next(executor, session):
    tool = CodeTool(executor, session_id=session.session_id, answer_after=0.2)
    assert tool.run({"code": UNTIL_GO + "1 / 0"}).is_running
    session.write_file("go", "")
    session.run("1")
    assert "ZeroDivisionError" in tool.run({"code": "2"}).text
