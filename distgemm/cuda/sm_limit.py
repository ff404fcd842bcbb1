"""A process-wide limit on the SMs that distgemm's kernels use."""

limit: int | None = None  # read it as `sm_limit.limit`


class limit_sms:  # noqa: N801
    """Makes later calls use at most `count` SMs, to leave room for other kernels.

    `None` lifts the limit. In a `with` statement it holds until the block ends. It does not bind
    the `portable` backend, whose kernels are cuBLAS's.
    """

    def __init__(self, count: int | None) -> None:
        global limit
        if count is not None and (type(count) is not int or count < 1):
            raise ValueError(f"count must be a positive integer or None, not {count!r}")
        self._previous, limit = limit, count

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        global limit
        limit = self._previous
