"""What each rank says about its call before anything is launched, and how the ranks compare it."""

import marshal
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import MismatchError

# An operation's place here is its id, which has 8 bits in a round's number on the device.
OPERATION_NAMES = (
    "setting up",
    "all_gather_gemm",
    "gemm_reduce_scatter",
    "gemm_all_reduce",
    "scatter_and_regather",
    "all_gather",
    "reduce_scatter",
    "all_reduce",
    "MixtureOfExperts",
)

Messages = tuple[bytes, ...]

_REJECTED = ""
_ERRORS: dict[str, type[Exception]] = {"TypeError": TypeError, "ValueError": ValueError}


class Shared(NamedTuple):
    """What must be equal on all ranks. An operation sets the fields that it has."""

    dtype: Any = None
    b_dtype: Any = None
    sparse: Any = None
    out_dtype: Any = None
    final_activation: Any = None
    activation: Any = None
    alpha: Any = None
    schedule: Any = None
    invariant: Any = None
    reduce_dtype: Any = None
    gather: Any = None
    blocked: Any = None
    depth: Any = None
    dim: Any = None
    shard_shape: Any = None
    shape: Any = None
    hidden_size: Any = None
    num_experts: Any = None
    top_k: Any = None
    sizes: Any = None
    slabs: Any = None
    has_bias: Any = None
    has_c: Any = None
    beta: Any = None
    eps: Any = None
    capturing: Any = None


_WORDING = {
    "b_dtype": "b's dtype",
    "sparse": "b being sparse",
    "final_activation": "activation",
    "activation": "the fused activation",
    "blocked": "scaling in blocks",
    "depth": "K",
    "shard_shape": "a's shape",
    "shape": "the shape of a @ b",
    "has_bias": "having a bias",
    "has_c": "adding a c",
    "eps": "the eps of rms_norm",
    "capturing": "being captured in a graph",
}
_ADVICE = dict.fromkeys(
    ("has_bias", "has_c", "beta"), "; it is added once, after the sum, so pass it on every rank"
)


def encode(step: str, shared: Shared, own: Any) -> bytes:
    """`own` is what may differ between ranks: small, plain values."""
    # Format 2 writes equal values as equal bytes, so messages can be cache keys.
    return marshal.dumps((step, tuple(shared), own), 2)


def encode_rejection(error: Exception) -> bytes:
    kind = "TypeError" if isinstance(error, TypeError) else "ValueError"
    return marshal.dumps((_REJECTED, kind, str(error)[:500]), 2)


def compare(messages: Sequence[bytes]) -> tuple[Shared, list[Any]]:
    """Returns the shared part and each rank's own, or raises the same error on every rank."""
    decoded = {message: marshal.loads(message) for message in dict.fromkeys(messages)}
    for message, (step, kind, text) in decoded.items():
        if step == _REJECTED:
            raise _ERRORS[kind](f"rank {messages.index(message)}: {text}")
    (_, (step, shared, _)), *others = decoded.items()
    for message, (other_step, other, _) in others:
        rank = messages.index(message)
        if other_step != step:
            raise MismatchError(f"rank 0 called {step}, but rank {rank} called {other_step}")
        if other == shared:
            continue
        for field, first, second in zip(Shared._fields, shared, other, strict=True):
            if repr(first) != repr(second):  # NaN equals itself here
                raise MismatchError(
                    f"{step}: {_WORDING.get(field, field)} is {first} on rank 0, "
                    f"but {second} on rank {rank}{_ADVICE.get(field, '')}"
                )
    return Shared(*shared), [decoded[message][2] for message in messages]
