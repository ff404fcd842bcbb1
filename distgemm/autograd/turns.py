"""Steps that the ranks' hosts take together before an operation."""

import functools
import marshal
from typing import NoReturn

from ..ops import signature
from ..runtime.group import Group


def reject(group: Group | None, error: TypeError | ValueError) -> NoReturn:
    """Raises on every rank, whichever step or operation the others are waiting in."""
    if group is None:
        raise error
    signature.reject(group.runtime.agreement, "setting up", error)


def from_every_rank(group: Group, step: str, operation: str, number: int) -> tuple[int, ...]:
    """Each rank's number. It travels as a signature, so a rank that is elsewhere is noticed."""
    local = signature.Local(
        a_shape=(number,), b_shape=(), widths=(), given=[], sms=0, blocked=False
    )
    message = marshal.dumps((step, {}, tuple(local)), 2)
    return _numbers_in(group.runtime.agreement.exchange(message, operation))


@functools.lru_cache(maxsize=1024)
def _numbers_in(messages: signature.Messages) -> tuple[int, ...]:
    return tuple(local.a_shape[0] for local in signature.compare(messages)[1])
