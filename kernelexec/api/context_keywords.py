"""The keywords that a context refuses, because keeping them as metadata would hide that they do nothing."""

import difflib
import functools
from collections.abc import Iterable

from kernelexec.api.keywords import ManagerKeywords, RunKeywords, SessionKeywords
from kernelexec.errors import OptionError

_OWN = {
    "session_id": ("session",),
    "variables": ("vars",),
    "working_directory": ("working_dir", "workdir", "cwd"),
}
_OTHER_NAMES = {
    "network": ("allow_network", "network_access", "network_mode", "internet", "allow_internet"),
    "max_memory": ("memory_limit", "max_memory_mb"),
    "timeout": ("timeout_seconds", "timeout_ms"),
    "env": ("envs", "env_vars"),
}
_CONVERSATION_IDS = ("conversationid", "conversation", "threadid", "chatid", "convid", "sessionkey", "contextid", "sid")
_SIMILARITY = 0.9
"""At this, `netwrk` is taken for `network`, but `network_id` and `tool` are the caller's own."""


def check_metadata(names: Iterable[str], *, has_session_id: bool) -> None:
    """Raises `OptionError` for a keyword that is an option, or that seems meant to name the session."""
    for name in names:
        advice = _advice_for(_plain(name))
        if not advice and not has_session_id and _closest(_plain(name), _CONVERSATION_IDS):
            advice = "Without session_id= each context has a new session, so give that too"
        if advice:
            raise OptionError(
                f"{name}= has no effect on a context. {advice}. "
                "To keep it only as a note, put it in context.metadata (see CHANGELOG.md)."
            )


@functools.lru_cache(1024)
def _advice_for(name: str) -> str | None:
    advice = {
        **{each: f"Give {each}= to the executor" for each in ManagerKeywords.__annotations__},
        **{each: f"Give {each}= to the executor or to executor.session()" for each in SessionKeywords.__annotations__},
        **{each: f"Give {each}= to execute()" for each in [*RunKeywords.__annotations__, "language"]},
        **{each: f"The name is {each}=" for each in _OWN},
    }
    meant = {_plain(each): each for each in advice}
    meant |= {_plain(other): each for each, others in (_OWN | _OTHER_NAMES).items() for other in others}
    close = _closest(name, meant) or _closest(name, ["sessionid", "variables", "timeout"], 0.85)
    return advice[meant[close]] if close else None


def _closest(name: str, names: Iterable[str], similarity: float = _SIMILARITY) -> str | None:
    return next(iter(difflib.get_close_matches(name, names, n=1, cutoff=similarity)), None)


def _plain(name: str) -> str:
    return name.lower().replace("_", "")
