"""Runs calls on threads while their caller goes on, and holds each result until it is collected."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent import futures
from typing import Any, Generic, NamedTuple, TypeVar

_T = TypeVar("_T")
# Calls that start together tend to end together. Taking the first alone would decode it in a batch of one.
_SECONDS_FOR_THE_REST = 0.02


class Permits:
    """Limits the calls that run at once, across all who share it."""

    def __init__(self, count: int):
        self.count = count
        self._free, self._next_in_line = threading.Semaphore(count), threading.Lock()

    @contextlib.contextmanager
    def one(self) -> Iterator[None]:
        # With the semaphore alone, a thread with a queue of calls would take back each permit that it frees.
        with self._next_in_line:
            self._free.acquire()
        try:
            yield
        finally:
            self._free.release()


class _Ticket(NamedTuple):
    request: Any
    result: futures.Future[Any]


class Background(Generic[_T]):
    """At most one call for each key. All methods are for one caller at a time."""

    def __init__(self, permits: Permits):
        self._permits = permits
        self._threads: futures.ThreadPoolExecutor | None = None
        self._tickets: dict[int, _Ticket] = {}

    def __contains__(self, key: int) -> bool:
        return key in self._tickets

    def request(self, key: int) -> Any:
        """What the key's call was given, or None if it has no call."""
        return self._tickets[key].request if key in self else None

    def submit(self, key: int, function: Callable[[Any], _T], request: Any) -> None:
        """Starts `function(request)`. An earlier call with this key ends first, and its result is lost."""
        if key in self and not self._tickets[key].result.cancel():
            futures.wait([self._tickets[key].result])
        self._tickets[key] = _Ticket(request, self.start(function, request))

    def start(self, function: Callable[[Any], Any], argument: Any) -> futures.Future[Any]:
        """Starts a call that nobody collects, and that `close` does not cancel."""

        def permitted() -> Any:
            with self._permits.one():
                return function(argument)

        self._threads = self._threads or futures.ThreadPoolExecutor(self._permits.count, "gfcr-episode")
        return self._threads.submit(permitted)

    def ended(self, keys: Collection[int], *, at_least_one: bool) -> list[int]:
        """Those of the keys whose calls have ended."""
        results = [self._tickets[key].result for key in keys]
        if at_least_one:
            futures.wait(results, return_when=futures.FIRST_COMPLETED)
            futures.wait(results, _SECONDS_FOR_THE_REST)
        return [key for key, result in zip(keys, results, strict=True) if result.done()]

    def collect(self, key: int) -> _T:
        """Waits for the call, and returns or raises what it did."""
        return self._tickets.pop(key).result.result()

    def keep_only(self, keys: Collection[int]) -> None:
        """Forgets the other keys' calls, except those that are running."""
        for key, (_, result) in list(self._tickets.items()):
            if key not in keys and (result.cancel() or result.done()):
                del self._tickets[key]

    def close(self) -> None:
        """Cancels the submitted calls that have not started, and waits for the rest."""
        self.keep_only(())
        if self._threads:
            self._threads.shutdown()
        self._threads, self._tickets = None, {}
