"""Futures and tasks that need no asyncio loop, so that exchanges between processes read as sequential code.

A task resumes synchronously when its future completes, so no command that follows a response can overtake the code
that awaits it. The seeded simulation depends on that too.
"""

from collections.abc import Callable, Coroutine, Generator
from typing import Any, Final, cast, final

from zbroker.model.errors import BrokerError
from zbroker.model.fatal import FatalError


@final
class Future[T = None]:
    """A result or a BrokerError that is set exactly once. Callbacks run in the order in which they were added."""

    def __init__(self) -> None:
        self._is_done = False
        self._value: object = None
        self._error: BrokerError | None = None
        self._callbacks: list[Callable[[], None]] = []

    def is_done(self) -> bool:
        return self._is_done

    def set_result(self, value: T | None = None) -> None:
        self._complete(value, None)

    def set_result_if_pending(self) -> None:
        """For a future that several events race to complete, such as a response and its timeout."""
        if not self._is_done:
            self._complete(None, None)

    def set_error(self, error: BrokerError) -> None:
        self._complete(None, error)

    def _complete(self, value: object, error: BrokerError | None) -> None:
        assert not self._is_done, "a future was completed twice"
        self._is_done = True
        self._value = value
        self._error = error
        for callback in self._callbacks:
            callback()
        self._callbacks.clear()

    def add_done_callback(self, callback: Callable[[], None]) -> None:
        """Call `callback` on completion, or immediately if the future is done."""
        if self._is_done:
            callback()
        else:
            self._callbacks.append(callback)

    def __await__(self) -> Generator[Future[T], None, T]:
        if not self._is_done:
            yield self
        if self._error is not None:
            raise self._error
        return cast(T, self._value)


def create_completed_future[T](value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


COMPLETED: Final = create_completed_future(None)


@final
class CountDownLatch:
    """Completes `future` at the `count`th call of `count_down`."""

    def __init__(self, count: int) -> None:
        self._remaining_count = count
        self.future: Future = Future() if count else COMPLETED

    def count_down(self) -> None:
        self._remaining_count -= 1
        if not self._remaining_count:
            self.future.set_result()


type TaskCoroutine = Coroutine[Any, None, object]
type CompletionCallback = Callable[[Any, BrokerError | None], None]


@final
class _Task:
    """Drives one coroutine from future to future."""

    def __init__(self, coroutine: TaskCoroutine, on_complete: CompletionCallback | None) -> None:
        self._coroutine = coroutine
        self._on_complete = on_complete

    def resume(self) -> None:
        # The caller completed the future. An error that propagated to it would skip the future's other callbacks.
        try:
            self.run_step()
        except Exception as error:
            raise FatalError("unhandled exception in a task") from error

    def run_step(self) -> None:
        value: object = None
        error: BrokerError | None = None
        awaited: Future[object] | None = None
        try:
            awaited = self._coroutine.send(None)
        except StopIteration as stop:
            value = stop.value
        except BrokerError as broker_error:
            if self._on_complete is None:
                raise
            error = broker_error
        except Exception as unexpected_error:
            raise FatalError("unhandled exception in a task") from unexpected_error
        if awaited is not None:
            awaited.add_done_callback(self.resume)
        elif self._on_complete is not None:
            self._on_complete(value, error)


def spawn(coroutine: TaskCoroutine, on_complete: CompletionCallback | None = None) -> None:
    """Start `coroutine` immediately. Without `on_complete`, any exception is a bug and ends the process."""
    _Task(coroutine, on_complete).run_step()


def start_task[T](coroutine: Coroutine[Any, None, T]) -> Future[T]:
    """Start `coroutine` immediately, and return a future of its result or BrokerError."""
    future: Future[T] = Future()
    spawn(coroutine, future._complete)
    return future


async def gather[T](futures: list[Future[T]]) -> list[T]:
    """Return the results in order. Raises the first error, but only after every future has completed."""
    results: list[T] = []
    first_error: BrokerError | None = None
    for future in futures:
        try:
            results.append(await future)
        except BrokerError as error:
            first_error = first_error or error
    if first_error is not None:
        raise first_error
    return results
