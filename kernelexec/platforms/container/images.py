"""From the image that the caller named to one that can run a kernel."""

import ast
import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from docker.errors import APIError
from docker.types import Mount

from kernelexec.errors import KernelStartError, OptionError
from kernelexec.kernel.languages.registry import Survey
from kernelexec.platforms.container.engine import Engine
from kernelexec.platforms.template import ENTRY_POINT
from kernelexec_kernel.text import BoundedText

DERIVED_REPOSITORY = "localhost/kernelexec-derived"

_CODE_INSIDE = "/opt/kernelexec/kernelexec_kernel"
_ORDER_INSIDE = "/opt/kernelexec/order"
_NEEDED = {"ipykernel": "ipykernel>=6.29", "cloudpickle": "cloudpickle>=3.0"}
_DATA_STACK = ("pandas", "pyarrow", "matplotlib", "duckdb")
_PIP_SETTINGS = ("index-url", "extra-index-url", "trusted-host", "proxy", "cert", "timeout", "retries")
_PROXIES = ("http_proxy", "https_proxy", "no_proxy")

_building = threading.Lock()
_surveys: dict[str, Survey] = {}


@dataclass(frozen=True)
class PreparedImage:
    id: str
    env: dict[str, str]
    survey: Survey


def running(image: str, python: str, *arguments: str) -> dict[str, Any]:
    """Returns the settings for a container that runs the kernel's package, whatever the image would run by itself."""
    return {
        "image": image,
        "entrypoint": [python, "-u", f"{_CODE_INSIDE}/{ENTRY_POINT.name}"],
        "command": list(arguments),
        "working_dir": "/",
        "healthcheck": {"test": ["NONE"]},
        "mounts": [bind(ENTRY_POINT.parent.resolve(), _CODE_INSIDE, writable=False)],
    }


def bind(source: Path, target: str | Path, *, writable: bool) -> Mount:
    return Mount(str(target), str(source), type="bind", read_only=not writable)


def prepare(
    engine: Engine, name: str, python: str | None, env: dict[str, str], confinement: dict[str, Any]
) -> PreparedImage:
    """Returns an image that can run a kernel, building it from the named one if need be.

    `env` holds what decides where programs are found.
    """
    base = engine.describe_image(name)
    if base is None:
        raise OptionError(
            f"The container engine has no image {name!r}. Check the name, or fetch it: "
            f"{'podman' if engine.is_podman else 'docker'} pull {name}"
        )
    image_env = dict(each.partition("=")[::2] for each in base["Config"].get("Env") or ())
    survey = _survey(engine, name, base["Id"], python, confinement | {"environment": env})
    if survey.version < (3, 9):
        version = ".".join(map(str, survey.version))
        raise OptionError(
            f"The image {name!r} has Python {version}. Use one with 3.9 or later, such as python:3.12-slim"
        )
    needed = [*_NEEDED, "pyarrow"] if "pandas" in survey.modules else _NEEDED
    if set(needed) <= set(survey.modules):
        return PreparedImage(base["Id"], image_env, survey)
    tag = _digest(base["Id"], survey.python)
    with _building:
        derived = engine.describe_image(f"{DERIVED_REPOSITORY}:{tag}")
        derived_id = derived["Id"] if derived else _derive(engine, name, base["Id"], survey, tag)
    survey = _survey(engine, name, derived_id, survey.python, confinement | {"environment": env})
    return PreparedImage(derived_id, image_env, survey)


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps([metadata.version("kernelexec"), *parts]).encode()).hexdigest()[:24]


def _survey(engine: Engine, name: str, image: str, python: str | None, config: dict[str, Any]) -> Survey:
    """Finds out what an image has. Its id stands for its content, so the answer is cached."""
    key = _digest(image, python, config["environment"])
    if key not in _surveys:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kernelexec", "images", key)
        try:
            _surveys[key] = Survey.model_validate_json(cache.read_bytes())
        except (OSError, ValueError):
            _surveys[key] = _run_survey(engine, name, image, python, config)
            with contextlib.suppress(OSError):
                cache.parent.mkdir(parents=True, exist_ok=True)
                cache.write_text(_surveys[key].model_dump_json())
    return _surveys[key]


def _run_survey(engine: Engine, name: str, image: str, python: str | None, config: dict[str, Any]) -> Survey:
    said = ""
    for candidate in (python, f"{python}/bin/python") if python else ("python3", "python"):
        output: list[bytes] = []
        with engine.explained(f"run the image {name!r}"):
            try:
                with engine.finished("survey", running(image, candidate, "survey") | config, output.append):
                    pass
            except APIError as error:
                # Engines tell of a program that cannot be run in words alone.
                if candidate not in str(error.explanation):
                    raise
                output.append(str(error.explanation).encode())
        for line in b"".join(output).splitlines():
            with contextlib.suppress(ValueError):
                return Survey.model_validate_json(line)
        said = said or b"".join(output).decode(errors="replace").strip()[-500:]
    raise OptionError(
        f"The image {name!r} has no working Python {f'at {python!r}' if python else 'on its PATH'}. Use an image with "
        f"Python 3.9 or later, such as python:3.12-slim, or give its path in the image as python=. It said: {said}"
    )


def _derive(engine: Engine, name: str, base: str, survey: Survey, tag: str) -> str:
    missing = [each for each in (*_NEEDED, *_DATA_STACK) if each not in survey.modules]
    log = BoundedText(3000)

    def show(chunk: bytes) -> None:
        log.extend(text := chunk.decode(errors="replace"), 0, "")
        print(text, end="", file=sys.stderr, flush=True)

    print(f"kernelexec: adding {', '.join(missing)} to a copy of {name}. This is done once.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder, engine.explained(f"build on the image {name!r}"):
        order = {"packages": [_NEEDED.get(each, each) for each in missing], "env": _pip_environment(Path(folder))}
        Path(folder, "order.json").write_text(json.dumps(order))
        config = running(base, survey.python, "furnish", f"{_ORDER_INSIDE}/order.json")
        config["mounts"].append(bind(Path(folder), _ORDER_INSIDE, writable=False))
        # The host's network, since that is where its pip settings hold.
        with engine.finished("build", config | {"user": "0", "network_mode": "host"}, show) as (container, code):
            if code:
                raise KernelStartError(
                    f"{', '.join(missing)} could not be added to the image {name!r}. That needs pip in the image and "
                    f"the network; or use an image that has ipykernel and cloudpickle. pip said:\n{log.render()}"
                )
            print(f"kernelexec: saving {DERIVED_REPOSITORY}:{tag}", file=sys.stderr)
            return str(engine.api.commit(container, DERIVED_REPOSITORY, tag)["Id"])


def _pip_environment(folder: Path) -> dict[str, str]:
    """Returns the environment with which pip reaches the host's package index."""
    env = {name: value for name, value in os.environ.items() if name.lower() in _PROXIES}
    listing = subprocess.run([sys.executable, "-P", "-m", "pip", "config", "list"], capture_output=True, text=True)
    settings = dict(line.partition("=")[::2] for line in listing.stdout.splitlines())
    for section in ("global", "install", ":env:"):
        for name in _PIP_SETTINGS:
            if value := settings.get(f"{section}.{name}"):
                env[f"PIP_{name.upper().replace('-', '_')}"] = ast.literal_eval(value)
    if os.path.isfile(certificates := env.pop("PIP_CERT", "")):
        shutil.copyfile(certificates, folder / "certificates.pem")
        env["PIP_CERT"] = f"{_ORDER_INSIDE}/certificates.pem"
    return env
