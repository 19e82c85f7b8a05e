"""JSON from copies of the standard modules, which no cell can reach to change their settings or to patch them."""

from __future__ import annotations

import importlib.util
from typing import Any


def _copy_of(name: str) -> Any:
    spec = importlib.util.find_spec(name)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_Encoder = _copy_of("json.encoder").JSONEncoder
Decoder = _copy_of("json.decoder").JSONDecoder
_ENCODER, _DECODER = _Encoder(), Decoder()


def dumps(value: object, **options: Any) -> str:
    text: str = (_Encoder(**options) if options else _ENCODER).encode(value)
    return text


def loads(text: str | bytes) -> Any:
    return _DECODER.decode(text if isinstance(text, str) else text.decode())
