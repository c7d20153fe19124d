"""The cache that tables, data sources and row samples share."""

from regtrack.data.table.cache import Cache


def test_value_is_computed_once():
    cache = Cache()
    assert cache.get_or_compute("key", lambda: None) is None
    assert cache.get_or_compute("key", lambda: 1) is None
    assert cache.get_or_compute("other key", lambda: 1) == 1


def test_value_is_replaced_only_if_it_is_not_reusable():
    cache = Cache()
    cache.get_or_compute("key", lambda: 10)
    assert cache.get_or_compute("key", lambda: 5, is_reusable=lambda value: value >= 5) == 10
    assert cache.get_or_compute("key", lambda: 20, is_reusable=lambda value: value >= 20) == 20
    assert cache.get_or_compute("key", lambda: 5) == 20


def test_uncached_items_are_computed_in_one_call():
    cache = Cache()
    calls = []

    def compute_squares(items):
        calls.append(items)
        return {item: item**2 for item in items if item > 0}

    assert cache.get_or_compute_many("key", [1, 2], compute_squares) == {1: 1, 2: 4}
    squares = cache.get_or_compute_many("key", [3, 0, 2], compute_squares)
    assert list(squares.items()) == [(3, 9), (2, 4)]
    assert cache.get_or_compute_many("key", [1, 3], compute_squares) == {1: 1, 3: 9}
    assert calls == [[1, 2], [3, 0]]
