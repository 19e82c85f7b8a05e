"""Google's clients against a real server. Each is given a loopback URL and a token, so none looks for Google."""

import asyncio
import base64
import json
from datetime import timedelta

import agentplatform
import pytest
import vertexai
from google.adk.agents import LlmAgent
from google.adk.code_executors.agent_engine_sandbox_code_executor import AgentEngineSandboxCodeExecutor
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.adk.runners import InMemoryRunner
from google.genai import types
from google.genai.errors import ClientError
from google.oauth2.credentials import Credentials

from servers.serving import running_server

pytestmark = [pytest.mark.slow, pytest.mark.isolated]


def connect(server, token=None, kind=agentplatform.Client):
    credentials = Credentials(token=token or server.token)
    return kind(project="p", location="us-central1", credentials=credentials, http_options={"base_url": server.url})


def create(sandboxes, engine, language="LANGUAGE_PYTHON", **config):
    spec = {"code_execution_environment": {"code_language": language}}
    return sandboxes.create(name=engine, spec=spec, config=config).response


def execute(sandboxes, name, code, **files):
    uploads = [{"name": path, "content": content} for path, content in files.items()]
    report, *rest = sandboxes.execute_code(name=name, input_data={"code": code, "files": uploads}).outputs
    return json.loads(report.data), {each.metadata.attributes["file_name"].decode(): each.data for each in rest}


def encode(content):
    return base64.b64encode(content).decode()


def upload(name, data=""):
    return {"data": data, "metadata": {"attributes": {"file_name": encode(name)}}}


@pytest.fixture(scope="module")
def client(native_server):
    return connect(native_server)


@pytest.fixture(scope="module")
def engine(client):
    name = client.runtimes.create().api_resource.name
    yield name
    client.runtimes.delete(name=name, force=True)


@pytest.fixture(scope="module")
def sandbox(client, engine):
    return create(client.sandboxes, engine).name


def test_state_files_and_failures(client, sandbox):
    content = bytes(range(256))
    assert execute(client.sandboxes, sandbox, None, **{"in/é.bin": content})[1] == {}
    report, files = execute(client.sandboxes, sandbox, "data = open('in/é.bin', 'rb').read(); print(len(data))")
    assert (report, files) == ({"msg_out": "256\n", "msg_err": "", "exit_status_int": 0}, {})
    report, files = execute(client.sandboxes, sandbox, "open('big', 'wb').write(data * 24000); 1 / 0")
    assert (report["exit_status_int"], files) == (106, {"big": content * 24000})
    assert "ZeroDivisionError" in report["msg_err"]


def test_a_file_past_the_limit_is_named_without_failing_the_cell(client, sandbox):
    report, files = execute(client.sandboxes, sandbox, "with open('huge', 'wb') as f: f.truncate(101 * 2**20)")
    assert (report["msg_err"], files) == ("", {})
    assert "stay in the sandbox: huge" in report["msg_out"]
    execute(client.sandboxes, sandbox, "import os; os.remove('huge')")


def test_files_that_a_response_leaves_out_are_mentioned(client, engine):
    code = "for n in range(10_050): open(f'{n}.txt', 'w').close()"
    report, files = execute(client.sandboxes, create(client.sandboxes, engine).name, code)
    assert len(files) == 1000 and "more than 10,000 entries" in report["msg_out"]


def test_charts_come_as_files(client, sandbox):
    _, files = execute(client.sandboxes, sandbox, "import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()")
    assert [(name[-4:], content[:4]) for name, content in files.items()] == [(".png", b"\x89PNG")]


def test_javascript(client, engine, javascript):
    name = create(client.sandboxes, engine, "LANGUAGE_JAVASCRIPT").name
    assert execute(client.sandboxes, name, "console.log([1, 2].map(x => x * 2).join())")[0]["msg_out"] == "2,4\n"


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_older_client_manages_sandboxes(native_server):
    engines = connect(native_server, kind=vertexai.Client).agent_engines
    engine = engines.create().api_resource.name
    made = [create(engines.sandboxes, engine, display_name=name, ttl="31536000s") for name in "abc"]
    assert abs(made[0].expire_time - made[0].create_time - timedelta(days=14)) < timedelta(minutes=1)
    assert [each.display_name for each in engines.sandboxes.list(name=engine, config={"page_size": 2})] == list("abc")
    found = engines.sandboxes.list(name=engine, config={"filter": 'display_name="b"'})
    assert [each.name for each in found] == [made[1].name]
    engines.sandboxes.delete(name=made[0].name)
    with pytest.raises(ClientError, match="still has sandboxes"):
        engines.delete(name=engine)
    engines.delete(name=engine, force=True)
    for each in made:
        with pytest.raises(ClientError, match="404 NOT_FOUND"):
            engines.sandboxes.get(name=each.name)


def test_running_code_renews_a_ttl(client):
    engine = client.runtimes.create().api_resource.name
    renewed = create(client.sandboxes, engine, ttl="600s")
    unused = create(client.sandboxes, engine, ttl="600s")
    execute(client.sandboxes, renewed.name, "1")
    assert renewed.expire_time < unused.expire_time < client.sandboxes.get(name=renewed.name).expire_time
    client.runtimes.delete(name=engine, force=True)


def test_rest_callers_may_use_the_other_spellings(api, sandbox):
    code = {"mimeType": "application/json", "data": encode(b"""{"code": "open('raw', 'rb').read().hex()"}""")}
    reply = api.post(f"/v1beta1/{sandbox}:execute", json={"inputs": [code, upload(b"raw", "+/8=")]}).json()
    assert "fbff" in json.loads(base64.b64decode(reply["outputs"][0]["data"]))["msg_out"]


@pytest.mark.parametrize(
    "inputs", [None, [{"data": "%%%"}], [{"data": encode(b"[]")}], *([upload(x)] for x in (b"../x", b"/x", b"\xff"))]
)
def test_bad_input_is_refused(api, sandbox, inputs):
    reply = api.post(f"/v1beta1/{sandbox}/:execute", content=json.dumps({"inputs": inputs}) if inputs else "{")
    assert (reply.status_code, reply.json()["error"]["status"]) == (400, "INVALID_ARGUMENT")


@pytest.mark.parametrize(("token", "error"), [("other-token", "404 NOT_FOUND"), ("wrong", "401 UNAUTHENTICATED")])
def test_a_token_sees_only_its_own(native_server, engine, sandbox, token, error):
    stranger = connect(native_server, token)
    with pytest.raises(ClientError, match=error):
        execute(stranger.sandboxes, sandbox, "1")
    with pytest.raises(ClientError, match=error):
        stranger.runtimes.delete(name=engine, force=True)


def test_adks_executor_in_an_agent_loop(client, engine):
    script, seen = ["```python\nx = 6\n```", "```python\nprint(x * 7007)\n```", "Done."], []

    class Executor(AgentEngineSandboxCodeExecutor):
        def _get_api_client(self):
            return client

    class Model(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            seen.append(str(llm_request.contents[-1]))
            yield LlmResponse(content=types.Content(role="model", parts=[types.Part(text=script.pop(0))]))

    executor = Executor(agent_engine_resource_name=engine)
    agent = LlmAgent(name="analyst", model=Model(model="scripted"), code_executor=executor)
    asyncio.run(InMemoryRunner(agent=agent).run_debug("Go on.", quiet=True))
    assert "42042" in seen[-1]


def test_a_sandbox_outlasts_a_restart(tmp_path):
    with running_server("--state-dir", tmp_path) as server:
        client = connect(server)
        name = create(client.sandboxes, client.runtimes.create().api_resource.name).name
        execute(client.sandboxes, name, "x = 42")
    with running_server("--state-dir", tmp_path) as server:
        client = connect(server)
        assert execute(client.sandboxes, name, "print(x)")[0]["msg_out"].startswith("42\n")


def test_a_stock_kernel(stock_kernel_server):
    client = connect(stock_kernel_server)
    name = create(client.sandboxes, client.runtimes.create().api_resource.name).name
    report, files = execute(client.sandboxes, name, "import shutil; print(shutil.copy('a', 'b'))", a=b"1")
    assert (report["msg_out"], files) == ("b\n", {"b": b"1"})
