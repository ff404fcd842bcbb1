"""What each rank says about its call before anything is launched, and how they are compared."""

import marshal
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from ..comm.agreement import MAX_MESSAGE_BYTES, Agreement
from ..errors import MismatchError
from .operands import Shape

_INVALID = "invalid"
_ERRORS: dict[str, type[Exception]] = {"TypeError": TypeError, "ValueError": ValueError}

Messages = tuple[bytes, ...]


class Local(NamedTuple):
    """The part of a signature that may differ between ranks."""

    a_shape: Shape
    b_shape: Shape
    widths: Shape
    given: list[tuple[str, int, Shape]]
    sms: int
    blocked: bool  # whether its scales change along K


def agree(
    agreement: Agreement, operation: str, shared: dict[str, Any], local: tuple[Any, ...]
) -> Messages:
    # Format 2 writes equal values as equal bytes, so messages can be cache keys.
    message = marshal.dumps((operation, shared, local), 2)
    if len(message) > MAX_MESSAGE_BYTES:
        reject(agreement, operation, ValueError("b is too long a list for one call; split it"))
    return agreement.exchange(message, operation)


def reject(agreement: Agreement, operation: str, error: TypeError | ValueError) -> NoReturn:
    """Takes this rank's turn, so that the others raise too and the group stays in step."""
    kind = "TypeError" if isinstance(error, TypeError) else "ValueError"
    agreement.exchange(marshal.dumps((_INVALID, kind, str(error)[:500]), 2), operation)
    raise error


def compare(messages: Sequence[bytes]) -> tuple[dict[str, Any], list[Local]]:
    """Returns the shared part and each rank's own, or raises the same error on every rank."""
    signatures = [marshal.loads(message) for message in messages]
    for rank, (operation, kind, text) in enumerate(signatures):
        if operation == _INVALID:
            raise _ERRORS[kind](f"rank {rank}: {text}")
    operation, shared, _ = signatures[0]
    for rank, (other_operation, other, _) in enumerate(signatures):
        if other_operation != operation:
            raise MismatchError(
                f"rank 0 called {operation}, but rank {rank} called {other_operation}"
            )
        for name, value in shared.items():
            if repr(other[name]) != repr(value):  # NaN equals itself here
                raise MismatchError(
                    f"{operation}: {name} is {value} on rank 0, but {other[name]} on rank {rank}"
                )
    return shared, [Local(*local) for _, _, local in signatures]
