"""A cache of values that are derived from a table or its source."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any


class Cache:
    """Values by key. A key is a tuple of the owning function and its arguments."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}

    def get_or_compute[T](
        self,
        key: Hashable,
        compute: Callable[[], T],
        is_reusable: Callable[[T], bool] | None = None,
    ) -> T:
        """Return the value for `key`, calling `compute` if there is none.

        A stored value for which `is_reusable` returns False is recomputed and replaced.
        """
        if key not in self._values:
            # If two threads compute the value, both get the first one that was stored.
            return self._values.setdefault(key, compute())
        value = self._values[key]
        if is_reusable is not None and not is_reusable(value):
            value = compute()
            self._values[key] = value
        return value

    def get_or_compute_many[K: Hashable, T](
        self, key: Hashable, items: Sequence[K], compute: Callable[[list[K]], Mapping[K, T]]
    ) -> dict[K, T]:
        """Return a value for each of `items`, computing the uncached ones in a single call.

        This lets many columns or splits share one pass over the data. `compute` receives the
        uncached items. An item that it omits from its result is omitted here too.
        """
        values: dict[K, T] = self._values.setdefault(key, {})
        if uncached_items := [item for item in items if item not in values]:
            values.update(compute(uncached_items))
        return {item: values[item] for item in items if item in values}
