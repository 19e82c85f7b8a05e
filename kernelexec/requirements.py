"""Checks on the names of packages and modules."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from kernelexec.errors import OptionError

MAX_PACKAGES = 500

_VERSION = r"(?:[<>]=?|[=!~]=) *[0-9v][A-Za-z0-9.*+!_-]*"
_PLAIN = re.compile(
    rf"(?P<name>[A-Za-z0-9][A-Za-z0-9._-]*) *(?:\[[A-Za-z0-9._, -]*\] *)?(?:{_VERSION}(?: *, *{_VERSION})*)?"
)
# pip takes these for files, whether or not they exist.
_FILE = re.compile(r"\.(?:whl|zip|egg|tar|tgz|tbz|txz|tlz|gz|bz2|xz|lz|lzma|txt|toml)$", re.IGNORECASE)
# The prefix keeps `scikit-learn`, which Python imports by another name, from being accepted and matching nothing.
_NPM_PACKAGE = re.compile(r"npm:(?:@[\w~-][\w.~-]*/)?[\w~-][\w.~-]*", re.ASCII)
_LISTS = (list, tuple, set, frozenset)


def check_requirement(text: object) -> str:
    from packaging.requirements import InvalidRequirement, Requirement

    plain = _PLAIN.fullmatch(text.strip(" ")) if isinstance(text, str) and len(text) <= 1000 else None
    if plain and not _FILE.search(plain["name"]) and not _FILE.search(plain[0]):
        try:
            return str(Requirement(plain[0]))
        except InvalidRequirement:
            pass
    raise OptionError(
        f"{text!r:.200} is not a plain requirement such as 'scipy' or 'requests[socks]>=2.31'. "
        "Give one package in each string, and no flags, URLs or markers. Give a local wheel as a pathlib.Path"
    )


def check_requirements(value: object, *, wheels_as_text: bool = False) -> list[str]:
    """Returns plain requirements, and the absolute paths of local wheels.

    A wheel has to be a `Path` unless `wheels_as_text` is set, since a string may have come from a model or a client.
    """
    given = [value] if isinstance(value, str | os.PathLike) else value
    if not isinstance(given, _LISTS) or len(given) > MAX_PACKAGES:
        raise OptionError(f"packages should be a list of at most {MAX_PACKAGES} requirements, such as ['scipy']")
    return [
        _check_wheel(Path(each))
        if isinstance(each, os.PathLike) or (wheels_as_text and isinstance(each, str) and each.endswith(".whl"))
        else check_requirement(each)
        for each in given
    ]


def is_wheel(requirement: str) -> bool:
    """Tells a local wheel from a plain requirement, among those that `check_requirements` has returned."""
    return requirement.startswith("/")


def package_name(requirement: str) -> str:
    return re.split(r"-" if is_wheel(requirement) else r"[^\w.-]", os.path.basename(requirement))[0]


def _check_wheel(path: Path) -> str:
    from packaging.utils import parse_wheel_filename

    try:
        parse_wheel_filename(path.name)
    except ValueError:
        example = "name-1.0-py3-none-any.whl"
        raise OptionError(f"{path} is neither a plain requirement nor a wheel with a name like {example}") from None
    if not (path := path.expanduser().absolute()).is_file():
        raise OptionError(f"The wheel {path} does not exist")
    return str(path)


def check_module_names(value: object) -> Collection[str]:
    if not isinstance(value, _LISTS):
        raise OptionError("it should be a list of module names, such as ['math', 'pandas']")
    for name in value:
        if not (
            isinstance(name, str) and (_NPM_PACKAGE.fullmatch(name) or all(map(str.isidentifier, name.split("."))))
        ):
            raise OptionError(
                f"{name!r:.200} is not a module's name as an import statement spells it. "
                "An npm package with - or @ in its name is written like 'npm:date-fns'"
            )
    return sorted(set(value))
