"""A kernel that is no process, for tests of the host's logic. It is reached through the real link, in JSON lines.

A cell in any language is Python, run on a dict of variables. It can call the functions in `ScriptedKernel._helpers`.
"""

import asyncio
import copy
import json
import sys
from collections import defaultdict, deque
from pathlib import Path

from kernelexec.kernel.connection import Kernel
from kernelexec.kernel.guard import Guard
from kernelexec.kernel.languages import Language, Languages, Machine
from kernelexec.kernel.link import Link
from kernelexec.models.sessions import ExecutionEnvironment
from kernelexec.platforms.base import Launcher, Provisioner
from kernelexec_kernel import values, wire

CRASH = {"died": 139}
"""As a fault, this is a worker that dies of the request."""
SILENCE = object()
"""As a fault, this is a kernel that never says anything again."""
MISSED = object()
"""As a fault of "freeze", this is a snapshot that is announced after a cell, and then not taken."""


class _Pause(BaseException):
    """Leaves a cell running. Its argument is the reply to an interrupt."""


class _End(BaseException):
    """Ends a cell. Its argument is the reply."""


class ScriptedKernel(Link):
    """The front and its workers. Each request of a type in `faults` takes the next one in place of its own reply."""

    def __init__(self, workspace, faults):
        super().__init__(None)
        self.workers, self.snapshots = {}, {}
        self._workspace, self._faults = workspace, faults
        self._loop = asyncio.get_running_loop()
        self._dead, self._paused, self._is_silent = set(), None, False

    async def open(self, on_message, on_end):
        self._on_message, self._on_end = on_message, on_end

    def send(self, message, attached=None):
        self._loop.call_soon(self._obey, json.loads(wire.encode(message)))

    def kill_idle_worker(self, name):
        self._dead.add(name)

    def kill(self):
        """Ends the whole kernel from outside. Any thread may call this."""
        self._loop.call_soon_threadsafe(self.end, self.lost)

    def _say(self, kind, **fields):
        self.data_received(wire.encode({"type": kind, **fields}))

    def _obey(self, message):
        kind, name = message["type"], message.get("worker")
        fault = self._faults[kind].popleft() if self._faults[kind] else None
        self._is_silent |= fault is SILENCE
        if self._is_silent or not self.is_open:
            return
        if name in self._dead and kind != "replace":
            self._reply(name, {"started": False, "died": 137})
        elif (reply := fault or getattr(self, f"_{kind}")(message)) is not None:
            self._reply(name, reply, "saved" if kind == "save_snapshot" else "reply")

    def _reply(self, worker, fields, kind="reply"):
        if fields.get("died"):
            self.workers.pop(worker, None)
            self._dead.discard(worker)
        self._say(kind, **{"started": True, **fields})

    def _settings(self, message):
        self._say("spawned", pid=1)

    def _start(self, message):
        self.workers.setdefault(message["worker"], {})
        return {}

    def _explain_stop(self, message):
        return {}

    def _helpers(self, reply):
        def end(kind, fields):
            raise kind(fields)

        return {
            "print": lambda value: self._say("stream", name="stdout", text=f"{value}\n", omitted=0, tail=""),
            "write": lambda name: (self._workspace / name).touch(),
            "remove": lambda name: (self._workspace / name).unlink(),
            "notify": reply.setdefault("notices", []).append,
            "crash": lambda: end(_End, CRASH),
            "hang": lambda: end(_Pause, _failure("KeyboardInterrupt")),
            "hang_in_c": lambda: end(_Pause, {"died": 137}),
            "kill_kernel": lambda: self.end(self.lost),
        }

    def _execute(self, message):
        name, reply = message["worker"], {}
        try:
            exec(message["code"], self._helpers(reply), self.workers[name])
        except _Pause as pause:
            self._paused = name, pause.args[0]
            return None
        except _End as end:
            return end.args[0]
        except Exception as error:
            return reply | _failure(type(error).__name__)
        if message["snapshot"]:
            self._reply(name, reply | {"freezing": True})
            return self._freeze(message)
        return reply

    def _freeze(self, message):
        if self._faults["freeze"] and self._faults["freeze"].popleft() is MISSED:
            self._say("missed", snapshot=message["snapshot"])
        else:
            self._snapshot(message)

    def _interrupt(self, message):
        if self._paused:
            (name, reply), self._paused = self._paused, None
            self._reply(name, reply | {"stopped": True})

    def _describe_files(self, message):
        return {}

    def _snapshot(self, message):
        self.snapshots[message["snapshot"]] = copy.deepcopy(self.workers[message["worker"]])
        return {}

    def _keep(self, message):
        if message["latest"] is None or message["latest"] in self.snapshots:
            kept = {message["latest"], *message["earlier"]}
            self.snapshots = {number: each for number, each in self.snapshots.items() if number in kept}

    def _replace(self, message):
        number = message["snapshot"]
        if number is not None and number not in self.snapshots:
            return {"missing": True}
        self.workers[message["worker"]] = copy.deepcopy(self.snapshots.get(number, {}))
        self._dead.discard(message["worker"])
        return {}

    def _save(self, message):
        return _write(self.workers[message["worker"]], message["path"])

    def _save_snapshot(self, message):
        return _write(self.snapshots[message["snapshot"]], message["path"])

    def _load(self, message):
        saved = json.loads(Path(message["path"]).read_text())
        self.workers[message["worker"]] = saved["variables"]
        return {"unsaved": saved["unsaved"]}

    def _reseed(self, message):
        return {}

    def _undefined_names(self, message):
        return {}

    def _set_variable(self, message):
        with open(message["path"], "rb") as file:
            self.workers[message["worker"]][message["name"]] = values.load(file)
        return {}

    def _get_variable(self, message):
        variables = self.workers[message["worker"]]
        if message["name"] not in variables:
            return {"missing": True}
        with open(message["path"], "wb") as file:
            values.dump(variables[message["name"]], file)
        return {}


def _failure(name):
    return {"exit_code": 1, "error": {"name": name, "value": "", "traceback": name}}


def _write(variables, path):
    """Saves variables. A set stands for a value that cannot be saved."""
    kept = {name: value for name, value in variables.items() if not isinstance(value, set)}
    unsaved = [{"name": name, "reason": "it is a set"} for name in variables if name not in kept]
    Path(path).write_text(json.dumps({"variables": kept, "unsaved": unsaved}))
    return {"unsaved": unsaved}


class _Languages(Languages):
    """Any name is a language, and each but "unsavable" can be saved."""

    def _find(self, name):
        return Language(name, name, holds=lambda value: True, can_save=name != "unsavable")


class _Provisioner(Provisioner):
    isolation = "none"

    def __init__(self, launcher, options, scratch):
        super().__init__(options, scratch)
        self.languages = _Languages(Machine(sys.executable, "python", {}))
        self._launcher = launcher

    async def start(self, layout, *, small=False):
        async def prepare(kernel):
            await kernel.start_worker("python")
            return Guard()

        kernel = Kernel(self._scratch.new_folder("kernel"), self._options.max_output)
        (kernel.folder / "exchange").mkdir()
        self._launcher.kernel = ScriptedKernel(layout.workspace, self._launcher.faults)
        await kernel.start(self._launcher.kernel, {}, prepare)
        return kernel

    def _check_session(self, own, directory):
        pass

    def _survey(self):
        return ExecutionEnvironment()

    async def wait_until_warm(self, *, small=False):
        pass

    async def close(self):
        pass


class ScriptedLauncher(Launcher):
    """Starts scripted kernels. `kernel` is the latest, which with a `state_dir` is never a spare."""

    def __init__(self):
        self.kernel = None
        self.faults = defaultdict(deque)

    def _provision(self, options, scratch):
        return _Provisioner(self, options, scratch)
