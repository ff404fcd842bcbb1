"""The sticky word that records a group's first failure. Kernels and hosts both write it."""

import enum

from ..errors import DistGemmError, MismatchError, PeerTimeout
from ..spec.signature import OPERATION_NAMES

UNKNOWN_RANK = 0xFFF


class Cause(enum.IntEnum):
    """The first three are also in kernels/flags.cuh."""

    TIMED_OUT = 1
    PLANS_DIFFER = 2
    ROUNDS_OVERLAP = 3
    RAISED = 4
    LEFT = 5
    TERMINATED = 6
    THREADS_OVERLAP = 7


def failure_word(cause: Cause, reporter: int, culprit: int, call: int) -> int:
    return call << 32 | cause << 24 | reporter << 12 | culprit


def error_for(word: int, timeout: float) -> DistGemmError:
    cause, reporter, culprit = Cause(word >> 24 & 0xFF), word >> 12 & 0xFFF, word & 0xFFF
    operation = OPERATION_NAMES[word >> 32 & 0xFF]
    who = "a rank" if culprit == UNKNOWN_RANK else f"rank {culprit}"
    kind, text = {
        Cause.TIMED_OUT: (PeerTimeout, f"rank {reporter} waited {timeout:g} s for {who}"),
        Cause.LEFT: (PeerTimeout, f"{who} closed the group or exited instead of making this call"),
        Cause.TERMINATED: (PeerTimeout, f"{who} was ended by SIGTERM"),
        Cause.PLANS_DIFFER: (
            MismatchError,
            f"rank {reporter} and {who} ran different operations at once; "
            "all ranks must replay graphs and make calls in the same order",
        ),
        Cause.ROUNDS_OVERLAP: (
            DistGemmError,
            f"{who} started it before its last operation had ended; "
            "order a graph's replay against the group's work on other streams",
        ),
        Cause.THREADS_OVERLAP: (
            DistGemmError,
            f"two threads of {who} made calls at once, so the ranks cannot tell which belong "
            "together; let one thread call at a time, in the same order on all ranks",
        ),
        Cause.RAISED: (DistGemmError, f"{who} raised an exception"),
    }[cause]
    return kind(f"{operation}: {text}. The group can no longer be used.")
