"""The sticky word that records a group's first failure. Kernels and hosts both write it."""

import enum

from ..errors import DistGemmError, MismatchError, PeerTimeout

OPERATIONS = ("setting up", "all_gather_gemm", "gemm_reduce_scatter", "gemm_all_reduce")
UNKNOWN_RANK = 0xFFF


class Cause(enum.IntEnum):
    """The first three are also in kernels/flags.cuh."""

    TIMED_OUT = 1
    PLANS_DIFFER = 2
    ROUNDS_OVERLAP = 3
    RAISED = 4
    LEFT = 5
    TERMINATED = 6


def call_id(sequence: int, operation: str) -> int:
    """Identifies a call on the device. A captured call keeps its id in every replay."""
    return (sequence << 2 | OPERATIONS.index(operation)) & 0xFFFF_FFFF


def failure_word(cause: Cause, reporter: int, culprit: int, call: int) -> int:
    return call << 32 | cause << 24 | reporter << 12 | culprit


def error_for(word: int, timeout: float) -> DistGemmError:
    cause, reporter, culprit = Cause(word >> 24 & 0xFF), word >> 12 & 0xFFF, word & 0xFFF
    operation = OPERATIONS[word >> 32 & 3]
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
        Cause.RAISED: (DistGemmError, f"{who} raised an exception"),
    }[cause]
    return kind(f"{operation}: {text}. The group can no longer be used.")
