"""`Semaphore`, `Lock` and `KeyedLock`."""

import sys

from zbroker.eventloop.futures import spawn
from zbroker.eventloop.locks import KeyedLock, Lock, Semaphore


def test_semaphore_admits_waiters_in_fifo_order_while_below_capacity():
    semaphore = Semaphore(10)
    permits = [semaphore.acquire(amount) for amount in (6, 6, 4, 1)]
    assert [permit.is_done() for permit in permits] == [True, True, False, False]
    semaphore.release(6)
    assert [permit.is_done() for permit in permits] == [True, True, True, False]
    semaphore.release(4)
    assert permits[3].is_done()


def test_semaphore_admits_an_amount_above_its_capacity():
    semaphore = Semaphore(10)
    assert semaphore.acquire(100).is_done()
    assert not semaphore.is_unused()
    semaphore.release(100)
    assert semaphore.is_unused()


def test_lock_serves_a_long_queue_in_order_without_recursion():
    lock, order = Lock(), []

    async def record_index(index):
        await lock.acquire()
        order.append(index)
        lock.release()

    waiter_count = 2 * sys.getrecursionlimit()
    lock.acquire()
    for index in range(waiter_count):
        spawn(record_index(index))
    assert order == []
    lock.release()
    assert order == list(range(waiter_count))
    assert not lock.is_locked()


def test_keyed_lock_excludes_only_the_same_key():
    locks = KeyedLock()
    permits = [locks.acquire(key) for key in "aab"]
    assert [permit.is_done() for permit in permits] == [True, False, True]
    locks.release("a")
    assert permits[1].is_done()
    assert locks.is_locked("a")
    locks.release("a")
    assert (locks.is_locked("a"), locks.is_locked("b")) == (False, True)


def test_keyed_lock_can_be_reacquired_by_a_waiter_during_release():
    locks = KeyedLock()

    async def acquire_twice():
        await locks.acquire("a")
        locks.release("a")
        await locks.acquire("a")

    locks.acquire("a")
    spawn(acquire_twice())
    locks.release("a")
    assert locks.is_locked("a")
    assert not locks.acquire("a").is_done()
