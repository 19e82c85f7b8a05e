"""Notices as the engine holds them. Code looks only at a notice's kind, so its text can be reworded freely."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, cast

from pydantic import BaseModel

Kind = Literal[
    # What became of the variables
    "rolled_back",
    "earlier_rollback",
    "not_rolled_back",
    "restored",
    "undone",
    "rerun",
    "restarted",
    "lost",
    "not_saved",
    "left_out",
    "seeds",
    # Files
    "added_files",
    "stray_files",
    "files",
    # The session's surroundings
    "limit",
    "network",
    "secrets",
    "options",
    "packages",
    "exit",
    # The cell itself
    "cell",
    "output",
    "display",
    "advice",
    "other",
]
"""A kernel sends only text, and the host gives that a kind by what it asked. So no cell can pose as the host."""


class Notice(NamedTuple):
    """A short sentence from the engine, meant for the model."""

    kind: Kind
    text: str


class HasNotices(Protocol):
    """A result or a manifest, whose notices are plain text, with their kinds beside them."""

    @property
    def notices(self) -> list[str]: ...
    @property
    def notice_kinds(self) -> Mapping[str, str]: ...


M = TypeVar("M", bound=BaseModel)


def of_kind(kind: Kind, texts: Iterable[str]) -> list[Notice]:
    return [Notice(kind, text) for text in texts]


def notices_of(holder: HasNotices) -> list[Notice]:
    return [Notice(cast(Kind, holder.notice_kinds.get(text, "other")), text) for text in holder.notices]


def as_fields(notices: Iterable[Notice]) -> dict[str, Any]:
    """Returns the fields of `HasNotices`. Of notices with the same text, the first stays."""
    kinds: dict[str, str] = {}
    for notice in notices:
        kinds.setdefault(notice.text, notice.kind)
    return {"notices": list(kinds), "notice_kinds": kinds}


def with_notice(result: M, kind: Kind, text: str) -> M:
    """Returns a result with one more notice."""
    return result.model_copy(update=as_fields([*notices_of(cast(HasNotices, result)), Notice(kind, text)]))
