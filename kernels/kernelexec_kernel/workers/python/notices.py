"""Sentences for the model that come up while a cell runs, and go out with its reply."""

from __future__ import annotations

_MOST = 20
_pending: dict[str, None] = {}


def add(notice: str) -> None:
    if len(_pending) < _MOST:
        _pending[notice] = None


def take() -> list[str]:
    taken = list(_pending)
    _pending.clear()
    return taken
