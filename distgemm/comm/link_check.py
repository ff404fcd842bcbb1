"""Checks that what the ranks send each other arrives. A driver can claim so and lose the writes."""

import torch

from ..schedules import build_programs
from ..schedules.program import Chunking, Collective, Problem
from ..spec.frame import EagerFrame, Frame
from .agreement import Agreement, RankError
from .transport import Round, Transport

COLUMNS = 2048
FEW_ROWS = 4  # 16 KiB


class WritesLost(RankError):
    """A link takes writes and does not deliver them."""


def open_round(transport: Transport, collective: Collective, rows: int) -> Round:
    """Each rank's block has that many rows, in bf16."""
    problem = Problem(collective, (rows,) * transport.size, COLUMNS)
    schedule = "rotate" if collective == "gather" else "direct"
    program = build_programs(problem, schedule, Chunking())[transport.rank]
    transport.reserve(2 * program.elements)
    return transport.open(program, torch.bfloat16)


def pattern(seed: int, rows: int, device: torch.device) -> torch.Tensor:
    values = (torch.arange(rows * COLUMNS, device=device, dtype=torch.int32) + 37 * seed) % 251 + 1
    return values.to(torch.bfloat16).view(rows, COLUMNS)


def only_gather(frame: Frame, round: Round, shard: torch.Tensor | None) -> None:
    round.begin(frame, shard)
    round.send_copies(frame)
    round.finish(frame, [])


def describe_loss(sender: int, receiver: int, how: str = "") -> str:
    return (
        f"what rank {sender} writes to rank {receiver}{how and f' by {how}'} does not arrive; "
        "on PCIe, check the IOMMU and ACS settings"
    )


def confirm_arrival(agreement: Agreement, loss: str | None) -> None:
    try:
        agreement.confirm(loss)
    except RankError as error:
        raise WritesLost(*error.args) from None


def check_link(transport: Transport) -> None:
    round = open_round(transport, "gather", FEW_ROWS)
    frame = EagerFrame(transport.device)
    only_gather(frame, round, pattern(transport.rank, FEW_ROWS, transport.device))
    lost = [
        chunk.sender
        for chunk in round.program.arrivals
        if not torch.equal(round.view(chunk), pattern(chunk.sender, FEW_ROWS, transport.device))
    ]
    round.release()
    confirm_arrival(transport.agreement, describe_loss(lost[0], transport.rank) if lost else None)
