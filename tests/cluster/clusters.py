"""Looking into the cluster of scripts/with-cluster, and adding nodes to it."""

import contextlib
import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

START_SECONDS = 180


def eventually(condition):
    """For what takes Ray a while, and announces itself in no way."""
    deadline = time.monotonic() + START_SECONDS
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)
    return found


def actors(ray, namespace):
    names = [each["name"] for each in ray.util.list_named_actors(all_namespaces=True) if each["namespace"] == namespace]
    return sorted(names)


def homes(ray, namespace):
    """Each session's node, as the hosts themselves have it."""
    found = {}
    for name in actors(ray, namespace):
        if name != "kernelexec-directory":
            node_id, _, sessions, _ = ray.get(ray.get_actor(name, namespace).describe.remote())
            for session in sessions:
                assert session.session_id not in found, "a session is in two places"
                found[session.session_id] = node_id
    return found


class Node:
    """A further node. Without a CPU, only those who name one of its resources get it."""

    def __init__(self, ray, *, cpus=0, megabytes=4000, env=None, resources=()):
        self.resource = uuid.uuid4().hex
        self._ray = ray
        resources = dict.fromkeys([self.resource, *resources], 1)
        parameters = json.dumps({"num_cpus": cpus, "memory": megabytes * 2**20, "resources": resources})
        command = [sys.executable, Path(__file__).with_name("joining_node.py"), parameters]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=os.environ | (env or {}))

    def __enter__(self):
        try:
            self.id = eventually(self._find)
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait_until_given_up()

    def wait_until_given_up(self):
        eventually(lambda: not any(each["Alive"] and each["NodeID"] == self.id for each in self._ray.nodes()))

    def kill(self):
        """As a power cut would: all of its processes at once, the kernels too."""
        if self._process.poll() is None:
            family = [psutil.Process(self._process.pid), *psutil.Process(self._process.pid).children(recursive=True)]
            for action in (psutil.Process.suspend, psutil.Process.kill):
                for process in family:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        action(process)
            self._process.wait()

    def _find(self):
        assert self._process.poll() is None, "the node did not start"
        return next((each["NodeID"] for each in self._ray.nodes() if self.resource in each["Resources"]), None)
