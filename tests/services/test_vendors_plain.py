"""The vendor session in a bare `exec` loop, where nothing of kernelexec's is installed or running."""

import asyncio
import json
import os
import sys

import pytest
from e2b_code_interpreter import Result

from kernelexec import CodeExecutorContext, LimitError
from kernelexec.api.base import ManagedExecutor
from kernelexec.models import Chart
from kernelexec.remote.service import Service
from kernelexec.remote.vendors import e2b, running
from kernelexec.remote.vendors.sandbox import Driver, Response, VendorSandbox
from kernelexec.remote.vendors.session import VendorPool
from kernelexec.remote.vendors.vertex import VertexOptions

LOOP = """
import contextlib, io, json, sys
sys.modules["kernelexec"] = sys.modules["kernelexec_kernel"] = sys.modules["IPython"] = None
namespace = {}
for line in sys.stdin:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(json.loads(line), namespace)
    print(json.dumps(printed.getvalue()), flush=True)
"""


class PlainSandbox(VendorSandbox):
    name = "plain"

    def __init__(self, process, folder):
        self.process, self.folder = process, folder

    async def exchange(self, code, uploads, wanted, seconds):
        for name, content in uploads.items():
            (self.folder / name).write_bytes(content)
        self.process.stdin.write(json.dumps(code).encode() + b"\n")
        printed = json.loads(await self.process.stdout.readline())
        return Response(printed, files={wanted: (self.folder / wanted).read_bytes()})

    async def keep_alive(self, busy_seconds):
        pass

    async def delete(self):
        self.process.kill()
        await self.process.communicate()


class Plain(Service, Driver):
    _options = VertexOptions
    vendor = "Plain"
    max_transfer = 1_000_000

    def __init__(self, folders):
        self.folders, self.made = folders, []

    def _open_pool(self, options):
        return VendorPool(self, options)

    async def create(self, language):
        folder = self.folders.mktemp("sandbox")
        env = os.environ | {"MPLBACKEND": "agg", "TMPDIR": str(self.folders.mktemp("tmp"))}
        pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
        self.made.append(await asyncio.create_subprocess_exec(sys.executable, "-c", LOOP, cwd=folder, env=env, **pipes))
        return PlainSandbox(self.made[-1], folder)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    return Plain(tmp_path_factory)


@pytest.fixture(scope="module")
def executor(service):
    with ManagedExecutor(service) as opened:
        yield opened


def test_frames_charts_and_await(executor):
    import pandas as pd

    context = CodeExecutorContext("s", {"sales": pd.DataFrame({"total": [1, 3, 2]})})
    code = "import asyncio\ntop = sales.nlargest(1, 'total')\ntop.plot.bar()\nawait asyncio.sleep(0, __name__)"
    result = executor.execute(code, "python", context)
    assert (result["output"], result["errors"], len(result["images"])) == ("'__main__'\n", "", 1)
    assert context.get_variable("top").to_dict() == {"total": {1: 3}}


def test_a_time_in_a_librarys_zone_is_summarised(executor):
    code = "import datetime, dateutil.tz\nat = datetime.datetime(2020, 1, 1, tzinfo=dateutil.tz.tzutc())"
    assert [each.summary for each in executor.session("s").run(code).variables] == ["2020-01-01 00:00:00+00:00"]


def test_a_timeout_keeps_the_state(executor):
    result = executor.session("s").run("import time\ntime.sleep(50)", timeout=1)
    assert (result.status, result.state) == ("timeout", "kept")
    assert "line 2" in result.errors


def test_a_seed_past_the_limit_fails_only_its_own_call(executor):
    with pytest.raises(LimitError, match="1,000,000"):
        executor.execute("1", "python", CodeExecutorContext("s", {"large": bytes(2_000_000)}))
    assert executor.session("s").run("1").output == "1\n"


def test_a_cell_that_will_not_stop_costs_its_sandbox(executor, service, monkeypatch):
    session = executor.session("stuck")
    session.run("import signal, time\nsignal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])")
    monkeypatch.setattr(running, "GRACE_SECONDS", 0.1)
    result = session.run("time.sleep(600)", timeout=0.1)
    assert (result.status, result.state) == ("timeout", "lost")
    assert service.made[-1].returncode is not None


def test_a_one_off_call_deletes_its_sandbox(executor, service):
    assert executor.execute("6 * 7")["output"] == "42\n"
    assert service.made[-1].returncode is not None


def test_e2b_chart_data_becomes_ours():
    axes = {"x_label": "Day", "y_label": None, "x_unit": None, "y_unit": None}
    bars = {"type": "bar", "title": "Sales", **axes, "elements": [{"label": "a", "value": 2, "group": "g"}]}
    ticks = {f"{axis}_{part}": [] for axis in "xy" for part in ("ticks", "tick_labels")}
    line = {"type": "line", "title": None, **axes, **ticks, "elements": [{"label": "l", "points": [[1, 5], [2, 6]]}]}
    shown = e2b._to_display(Result(chart={"type": "superchart", "title": None, "elements": [bars, line]}))
    first, second = Chart.model_validate(shown.metadata["kernelexec"]["chart"]).subplots
    assert (first.title, first.x_axis.label, first.bars[0].value) == ("Sales", "Day", 2)
    assert second.series[0].points == [(1, 5), (2, 6)]
