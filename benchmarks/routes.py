"""Reads the routes that a program takes from the library's log."""

import contextlib
import logging
import threading
from collections.abc import Iterator

_logger = logging.getLogger("jax_dsa")
_thread = threading.local()  # Programs are lowered side by side.


def _note(record: logging.LogRecord) -> bool:
    """Takes the lines about routes out of the log, and lets the others through."""
    fields = vars(record)
    if "route" in fields and (routes := getattr(_thread, "routes", None)) is not None:
        routes[f"{fields['op']}: {fields['route']}"] = None
        return False
    return True


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """While it lasts, `taken` works in every thread."""
    level = _logger.level
    _logger.setLevel(logging.DEBUG)
    _logger.addFilter(_note)
    try:
        yield
    finally:
        _logger.removeFilter(_note)
        _logger.setLevel(level)


@contextlib.contextmanager
def taken() -> Iterator[dict[str, None]]:
    """An ordered set of "op: route", for what this thread lowers meanwhile."""
    _thread.routes = {}
    try:
        yield _thread.routes
    finally:
        del _thread.routes
