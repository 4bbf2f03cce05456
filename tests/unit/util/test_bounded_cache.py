"""`BoundedCache`."""

from zbroker.util.bounded_cache import BoundedCache


def test_cache_is_cleared_only_when_the_weight_would_exceed_the_limit():
    cache = BoundedCache(10)
    assert cache.put("a", 1, weight=9) == 1
    cache.put("b", 2)
    assert (cache.get("a"), cache.get("b")) == (1, 2)
    cache.put("c", 3)
    assert (cache.get("a"), cache.get("c"), len(cache)) == (None, 3, 1)


def test_discard_removes_one_key_and_ignores_a_missing_one():
    cache = BoundedCache(10)
    cache.put("a", 1)
    cache.put("b", 2)
    cache.discard("a")
    cache.discard("missing")
    assert (cache.get("a"), cache.get("b")) == (None, 2)


def test_clear_resets_the_weight():
    cache = BoundedCache(2)
    cache.put("a", 1)
    cache.clear()
    cache.put("b", 2)
    cache.put("c", 3)
    assert len(cache) == 2
