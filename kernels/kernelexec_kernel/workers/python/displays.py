"""Rich output: MIME bundles from IPython's display machinery, sent to the front."""

from __future__ import annotations

import base64
import contextlib
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher

from kernelexec_kernel.own_json import dumps, loads
from kernelexec_kernel.workers.python import attribution, streams
from kernelexec_kernel.workers.python.link import link
from kernelexec_kernel.workers.requests import fit_display

KEPT_RESULTS = 10
MAX_JSON_DEPTH = 100
_WIDGET = "application/vnd.jupyter.widget-view+json"
_SHORT_TEXT = 10_000
_MAY_END_IN_SEMICOLON = re.compile(r";\s*(?:#|\Z)")


@dataclass
class _Hooks:
    """The hooks through which chart capture follows what else is displayed."""

    is_repeat: Callable[[dict[str, Any]], bool] = lambda data: False
    on_clear: Callable[[], None] = lambda: None


hooks = _Hooks()
_widgets: set[str] = set()


def publish(data: dict[str, Any], metadata: dict[str, Any] | None = None, **fields: Any) -> None:
    if not (link.connected and attribution.in_running_cell()):
        print(data.get("text/plain", ""))
        return
    if _WIDGET in data and not fields.get("display_id"):
        fields["display_id"] = data[_WIDGET]["model_id"]
        _widgets.add(fields["display_id"])
    message = {"type": "display", **_bundle(data, metadata or {}), **fields}
    if fields.get("is_result"):
        link.send(message)  # The reply follows at once, and keeps the order.
    else:
        link.send_in_order(message)


def update_widgets() -> None:
    """Replaces the text of each widget that the cell displayed with its text as it is now."""
    while _widgets:
        model = _widgets.pop()
        with contextlib.suppress(Exception):  # It was closed.
            data = sys.modules["ipywidgets.widgets.widget"]._instances[model]._repr_mimebundle_()
            publish(data, display_id=model, update=True)


def _unless_repeated(data: dict[str, Any]) -> dict[str, Any]:
    """Drops the picture of a chart that the cell has saved.

    A value that was merely drawn as a picture keeps its text.
    """
    if not hooks.is_repeat(data):
        return data
    text = data.get("text/plain")
    is_value = isinstance(text, str) and not text.startswith("<") and "image/svg+xml" not in data
    return {"text/plain": text} if is_value else {}


def _bundle(data: dict[str, Any], metadata: dict[str, Any]) -> dict[str, Any]:
    """Returns the representations that can be sent, and the names of those that cannot."""
    text = data.get("text/plain")
    if len(data) == 1 and type(text) is str and len(text) <= _SHORT_TEXT and not metadata:
        return {"data": data}
    entries = {str(mime_type): value for mime_type, value in data.items()}
    dropped = []
    for mime_type in list(entries):
        try:
            entries[mime_type] = _plain(entries[mime_type])
        except ValueError:
            dropped.append(mime_type)
            del entries[mime_type]
    try:
        metadata = _plain(metadata)
    except ValueError:
        dropped.append("metadata")
        metadata = {}
    fitted = fit_display(entries, metadata)
    return {**fitted, "dropped": dropped + fitted["dropped"]}


def _plain(value: Any) -> Any:
    """Raises ValueError for what is circular or nested too deeply for the host."""
    if isinstance(value, (bytes, bytearray)):
        return base64.b64encode(value).decode()
    if isinstance(value, str) or value == {}:
        return value
    try:
        plain = loads(dumps(value, default=_to_json, skipkeys=True))
    except RecursionError as error:
        raise ValueError("nested too deeply") from error
    level = [plain]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = (each.values() if type(each) is dict else each for each in level if type(each) in (dict, list))
        level = [child for container in containers for child in container]
        if not level:
            return plain
    raise ValueError("nested too deeply")


def _to_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return _plain(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


class Publisher(DisplayPublisher):
    """Serves `display()`."""

    def publish(  # type: ignore[override]
        self, data: Any, metadata: Any = None, *, transient: Any = None, update: bool = False, **_: Any
    ) -> None:
        display_id = (transient or {}).get("display_id")
        if shown := data if display_id else _unless_repeated(data):
            publish(shown, metadata, display_id=display_id and str(display_id), update=bool(update))

    def clear_output(self, wait: bool = False) -> None:
        if attribution.in_running_cell():
            hooks.on_clear()
            link.send_in_order({"type": "clear", "wait": bool(wait)})

    def set_parent(self, parent: object) -> None:
        """Does nothing, since the front attributes output to cells."""


class ResultHook(DisplayHook):
    """Shows the value of a cell's last expression."""

    @property
    def prompt_count(self) -> int:
        shell: Any = self.shell
        return int(shell.cell_number)

    def __call__(self, result: Any = None) -> None:
        if result is None or self.quiet():
            return
        data, metadata = self.compute_format_data(result)
        self.update_user_ns(result)
        self.fill_exec_result(result)
        if data:
            streams.flush()
            self.write_format_data(data, metadata)

    def quiet(self) -> bool:
        shell: Any = self.shell
        source = "".join(shell.history_manager.input_hist_parsed[shell.cell_number : shell.cell_number + 1])
        return ";" in source and bool(
            _MAY_END_IN_SEMICOLON.search(source) and self.semicolon_at_end_of_expression(source)
        )

    def compute_format_data(self, result: Any) -> Any:
        # Asking a dozen formatters about a number would take a third of a small cell's time.
        if type(result) in (bool, int, str):
            with contextlib.suppress(ValueError):  # An integer with too many digits.
                return {"text/plain": repr(result)}, {}
        return super().compute_format_data(result)

    def write_format_data(self, format_dict: Any, md_dict: Any = None) -> None:
        if shown := _unless_repeated(format_dict):
            publish(shown, md_dict, is_result=True)

    def update_user_ns(self, result: Any) -> None:
        self.check_for_underscore()
        super().update_user_ns(result)
        # `Out` would keep every frame that was ever looked at alive.
        shell: Any = self.shell
        results = shell.history_manager.output_hist
        for number in list(results)[:-KEPT_RESULTS]:
            del results[number]
            shell.forget(f"_{number}")

    def set_parent(self, parent: object) -> None:
        """Does nothing, since the front attributes output to cells."""
