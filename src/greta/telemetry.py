"""Counters, timers and events. With no subscriber, an event or a timer costs one branch."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeAlias

from greta import forking

__all__ = ["counters", "subscribe"]

Subscriber: TypeAlias = Callable[[str, Mapping[str, Any]], object]

_guard = forking.Guard()
_counters: defaultdict[str, int] = defaultdict(int)
_subscribers: dict[object, Subscriber] = {}
_IDLE = nullcontext()


def subscribe(callback: Subscriber) -> Callable[[], None]:
    """Call `callback(name, fields)` for every event, on the thread that caused it.

    Returns a function that ends the subscription.
    """
    key = object()
    _subscribers[key] = callback

    def unsubscribe() -> None:
        _subscribers.pop(key, None)

    return unsubscribe


def counters() -> dict[str, int]:
    """A snapshot of every counter, as totals since the process started."""
    with _guard.lock:
        return dict(_counters)


def count(name: str, amount: int = 1) -> None:
    with _guard.lock:
        _counters[name] += amount


def emit(name: str, **fields: object) -> None:
    if not _subscribers:
        return
    for callback in list(_subscribers.values()):
        try:
            callback(name, fields)
        except Exception as error:  # An observer's bug must not break the work that it observes.
            warnings.warn(f"a telemetry subscriber failed on {name}: {error!r}", stacklevel=2)


def timer(name: str, **fields: object) -> AbstractContextManager[None]:
    """Emit `name` when the block ends, with its duration as `seconds`."""
    return _timed(name, fields) if _subscribers else _IDLE


@contextmanager
def _timed(name: str, fields: dict[str, object]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    emit(name, seconds=time.perf_counter() - start, **fields)
