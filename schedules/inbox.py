"""How the low-latency kernel lays a problem out in the ranks' inboxes, and how long it takes.

An inbox has two halves, which rounds use in turn. In a half, each sender has a part for each trip.
"""

from typing import Literal, NamedTuple, get_args

from .cost import Link
from .program import Collective, Problem

Mode = Literal["one-shot", "two-shot", "scatter", "gather"]
MODES: tuple[Mode, ...] = get_args(Mode)  # in the order of the kernel's enum

# The schedules whose traffic the kernel has, by collective.
MODE_OF: dict[tuple[Collective, str], Mode] = {
    ("all-reduce", "one-shot"): "one-shot",
    ("all-reduce", "two-shot"): "two-shot",
    ("scatter", "direct"): "scatter",
    ("gather", "rotate"): "gather",
}
HALF_BYTES = 8 << 20
MOST_RANKS = 16

_PIECE_BYTES = 32 * 16
_LAUNCH_SECONDS, _TRIP_SECONDS = 1e-6, 1.5e-6  # a trip is a store over NVLink, and the poll for it
_BYTES_PER_SM = 45e9  # a second, to and from L2


class Layout(NamedTuple):
    row_vectors: int
    row_pieces: int
    part_bytes: int
    second_trip: int  # where its parts start
    used_bytes: int  # of a half


def layout_of(problem: Problem, mode: Mode, element_size: int) -> Layout:
    vectors, ranks = -(-problem.full_extent * element_size // 16), problem.ranks
    row_pieces = -(-vectors // 32)
    pieces = sum(problem.sizes) * row_pieces
    owned = {"one-shot": pieces, "two-shot": -(-pieces // ranks)}
    part = owned.get(mode, max(problem.sizes) * row_pieces) * _PIECE_BYTES
    trips = 2 if mode == "two-shot" else 1
    return Layout(vectors, row_pieces, part, ranks * part, trips * ranks * part)


def predict(problem: Problem, mode: Mode, element_size: int, link: Link, sms: int) -> float:
    """The kernel's seconds. A received byte is also stored, read and replaced by the marker."""
    layout = layout_of(problem, mode, element_size)
    trips = 2 if mode == "two-shot" else 1
    sent = trips * (problem.ranks - 1) * layout.part_bytes
    touched = 3 * sent + 2 * problem.whole.area * element_size
    moving = max(sent / link.store_bandwidth, touched / (sms * _BYTES_PER_SM))
    return _LAUNCH_SECONDS + trips * _TRIP_SECONDS + moving
