"""Logs and metrics. They name routes by their patterns, and hold nothing that a client chose."""

import logging
import re
import traceback

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import Scope

from kernelexec.models import AuditEvent, CellAuditEvent, CommandAuditEvent

_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})
_SCOPED_ID = re.compile(r"[0-9a-f]{32}:")
_BUCKETS = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300)

logger = logging.getLogger("kernelexec")


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        labels = ["protocol", "method", "route"]
        self._requests = Counter("kernelexec_requests", "Requests answered.", [*labels, "status"], registry=registry)
        self._seconds = Histogram(
            "kernelexec_request_seconds", "Time to the end of a response.", labels, buckets=_BUCKETS, registry=registry
        )
        self.calls = Gauge("kernelexec_calls", "Calls that are running or waiting.", registry=registry)
        self.sessions = Gauge("kernelexec_sessions", "Sessions of all tokens.", ["status"], registry=registry)
        self._cells = Counter("kernelexec_cells", "Cells that have ended.", ["status", "state"], registry=registry)
        self._cell_seconds = Histogram(
            "kernelexec_cell_seconds", "Time that cells ran.", buckets=_BUCKETS, registry=registry
        )
        self._cpu_seconds = Counter("kernelexec_session_cpu_seconds", "CPU time of all sessions.", registry=registry)

    def count(self, event: AuditEvent) -> None:
        if isinstance(event, CellAuditEvent) and event.status:
            self._cells.labels(event.status, event.state).inc()
            self._cell_seconds.observe(event.seconds)
        if isinstance(event, CellAuditEvent | CommandAuditEvent) and event.usage:
            self._cpu_seconds.inc(event.usage.cpu_seconds)

    def record(self, protocol: str, scope: Scope, status: int, seconds: float) -> None:
        method = scope["method"] if scope["method"] in _METHODS else "OTHER"
        route = getattr(scope.get("route"), "path", "-")
        self._requests.labels(protocol, method, route, status).inc()
        self._seconds.labels(protocol, method, route).observe(seconds)
        logger.info("%s %s %s %d %.1fms", protocol, method, route, status, 1000 * seconds)


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    handler.addFilter(_redact)
    logging.getLogger().addHandler(handler)
    logger.setLevel(logging.INFO)


def _redact(record: logging.LogRecord) -> bool:
    """Strips a log record of content.

    An exception's message can quote code or data, so only its class and stack stay.
    """
    if isinstance(record.args, tuple):
        record.args = tuple(map(_without_content, record.args))
    if record.exc_info and record.exc_info[1]:
        _, error, stack = record.exc_info
        record.msg, record.args = record.getMessage().partition("\n")[0], None
        record.exc_info, record.exc_text = None, "".join(traceback.format_tb(stack)) + type(error).__name__
    return True


def _without_content(argument: object) -> object:
    if isinstance(argument, BaseException):
        return type(argument).__name__
    return "..." if isinstance(argument, str) and _SCOPED_ID.match(argument) else argument
