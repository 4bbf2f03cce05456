"""Futures, tasks, `gather` and `CountDownLatch`."""

import pytest

from zbroker.eventloop.futures import CountDownLatch, Future, create_completed_future, gather, spawn, start_task
from zbroker.model.errors import BrokerError
from zbroker.model.fatal import FatalError


async def await_future(future):
    return await future


def record_outcome(coroutine):
    """Start `coroutine`, and return a list that receives its (result, error)."""
    outcomes = []
    spawn(coroutine, lambda result, error: outcomes.append((result, error)))
    return outcomes


def test_task_resumes_synchronously_with_the_result():
    future = Future()
    outcomes = record_outcome(await_future(future))
    assert outcomes == []
    future.set_result(7)
    assert outcomes == [(7, None)]


def test_awaiting_a_completed_future_does_not_suspend():
    assert record_outcome(await_future(create_completed_future(7))) == [(7, None)]


def test_error_propagates_through_start_task():
    future, error = Future(), BrokerError("failed")
    outcomes = record_outcome(await_future(start_task(await_future(future))))
    future.set_error(error)
    assert outcomes == [(None, error)]


def test_callbacks_run_in_order_and_immediately_after_completion():
    future, calls = Future(), []
    future.add_done_callback(lambda: calls.append(1))
    future.add_done_callback(lambda: calls.append(2))
    future.set_result()
    future.add_done_callback(lambda: calls.append(3))
    assert calls == [1, 2, 3]


def test_second_completion_cannot_overwrite_an_error():
    future, error = Future(), BrokerError("failed")
    future.set_error(error)
    future.set_result_if_pending()
    with pytest.raises(AssertionError, match="completed twice"):
        future.set_result()
    assert record_outcome(await_future(future)) == [(None, error)]


def test_unexpected_exception_in_a_task_is_fatal():
    async def raise_key_error():
        raise KeyError("bug")

    with pytest.raises(FatalError) as raised:
        record_outcome(raise_key_error())
    assert isinstance(raised.value.__cause__, KeyError)


def test_broker_error_in_a_resumed_task_without_a_callback_is_fatal():
    future = Future()
    spawn(await_future(future))
    with pytest.raises(FatalError):
        future.set_error(BrokerError("failed"))


def test_gather_returns_results_in_argument_order():
    first, second = Future(), Future()
    outcomes = record_outcome(gather([first, second]))
    second.set_result("second")
    first.set_result("first")
    assert outcomes == [(["first", "second"], None)]


def test_gather_raises_the_first_error_after_all_futures_complete():
    first, second, error = Future(), Future(), BrokerError("first")
    outcomes = record_outcome(gather([first, second]))
    first.set_error(error)
    assert outcomes == []
    second.set_error(BrokerError("second"))
    assert outcomes == [(None, error)]


@pytest.mark.parametrize("count", [0, 1, 3])
def test_latch_completes_at_the_last_count_down(count):
    latch = CountDownLatch(count)
    for _ in range(count):
        assert not latch.future.is_done()
        latch.count_down()
    assert latch.future.is_done()
