"""A package index on loopback, which is the only one that these tests' pip knows."""

import functools
import http.server
import os
import threading
import uuid
import zipfile

import pytest


class Index:
    def __init__(self, folder):
        self.folder = folder
        self.requests = []
        self.stalled, self.resume = threading.Event(), threading.Event()
        self.url = ""

    def add(self, name, version="1.0", *, requires=(), files=None):
        info = f"{name}-{version}.dist-info"
        needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
        contents = {
            f"{name}/__init__.py": f"import os\nversion = {version!r}\ndef main():\n    print('ran', version)\n",
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/entry_points.txt": f"[console_scripts]\n{name}-tool = {name}:main\n",
            f"{info}/RECORD": "",
        }
        (self.folder / name).mkdir(exist_ok=True)
        with zipfile.ZipFile(self.folder / name / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            for path, text in (contents | (files or {})).items():
                wheel.writestr(path, text)


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    made = Index(tmp_path)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            made.requests.append(self.path)
            if self.path == "/stalls/":
                made.stalled.set()
                made.resume.wait(60)
            else:
                super().do_GET()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        made.url = f"http://127.0.0.1:{server.server_port}/"
        for name in list(os.environ):
            if name.startswith("PIP_") or name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)
        made.env = {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": made.url, "PIP_NO_CACHE_DIR": "1"}
        for name, value in made.env.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield made
        made.resume.set()
        server.shutdown()


@pytest.fixture
def other_session(executor):
    with executor.session(uuid.uuid4().hex) as opened:
        yield opened


@pytest.fixture(params=["namespaces", pytest.param("landlock", marks=pytest.mark.slow)])
def isolation(request):
    return request.param
