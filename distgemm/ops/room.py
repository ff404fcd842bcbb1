"""Finds out together whether every rank has the memory for a large call's results.

Once a call is under way, a rank that runs out can only poison the group.
"""

import math
from collections.abc import Sequence

import torch

from ..comm.transport import Transport
from .operands import Operands, Shape

# Asking costs another exchange between the hosts, which calls of this size do not notice.
_LARGE_BYTES = 64 << 20

Room = list[int] | None  # the sizes of this rank's allocations, or None if no rank's are large


def room_for(
    operands: Operands, shapes: Sequence[Sequence[Shape]], rank: int, gathered: int, keeps: bool
) -> Room:
    """`shapes` are every rank's results. With `keeps`, this one returns `gathered` bytes too."""
    sizes = [[math.prod(shape) * operands.out_dtype.itemsize for shape in own] for own in shapes]
    if max(gathered, *map(sum, sizes)) < _LARGE_BYTES:
        return None
    return ([] if operands.outs else sizes[rank]) + [gathered] * keeps


def hold_room(transport: Transport, sizes: list[int], operation: str) -> list[torch.Tensor]:
    """Once the blocks are dropped, torch's allocator keeps them for the call to take."""
    blocks, problem = [], None
    try:
        blocks = [torch.empty(size, dtype=torch.uint8, device=transport.device) for size in sizes]
    except RuntimeError as error:
        reason = str(error).partition("\n")[0][:200]
        problem = f"{operation} needs {sum(sizes):,} bytes for its results ({reason})"
    transport.agreement.confirm(problem, operation)
    return blocks
