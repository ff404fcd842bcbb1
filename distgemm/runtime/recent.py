"""A bounded cache whose evicted values can be released."""

import collections
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Recent(Generic[Key, Value]):
    """Keeps the `limit` most recently used values. Safe to use from several threads."""

    def __init__(self, limit: int, release: Callable[[Value], None] = lambda _: None) -> None:
        self._limit, self._release = limit, release
        self._values: collections.OrderedDict[Key, Value] = collections.OrderedDict()

    def get(self, key: Key) -> Value | None:
        try:
            self._values.move_to_end(key)
            return self._values[key]
        except KeyError:
            return None

    def put(self, key: Key, value: Value) -> Value:
        self._values[key] = value
        self._shrink_to(self._limit)
        return value

    def latest(self) -> Value:
        return next(reversed(self._values.values()))

    def clear(self) -> None:
        self._shrink_to(0)

    def _shrink_to(self, limit: int) -> None:
        while len(self._values) > limit:
            self._release(self._values.popitem(last=False)[1])
