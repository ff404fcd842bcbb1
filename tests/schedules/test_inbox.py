"""The low-latency kernel's inboxes: their layout, and their reuse with a rank one round ahead."""

import itertools
import random

import pytest

from distgemm.schedules import build_programs, inbox
from distgemm.schedules.checker import BrokenProgram
from distgemm.schedules.program import Chunking, Problem, split
from distgemm.schedules.rounds import LowLatencyRound, RoundProtocol, check_rounds


def large(ranks):
    return build_programs(Problem("all-reduce", split(40, ranks), 64), "two-shot", Chunking())


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_any_mix_of_small_and_large_rounds_is_safe(ranks):
    for rounds in itertools.product([LowLatencyRound(ranks), large(ranks)], repeat=5):
        check_rounds(rounds)


@pytest.mark.parametrize(
    ("weakening", "complaint"),
    [
        ({"inbox_halves": 1}, "inbox reused early: rank 1 may send round 1"),
        ({"vacates_inbox": False}, "stale data: rank 0's inbox may satisfy round 2"),
        ({"low_latency_hears_peers": False}, "inbox reused early"),
        ({"announcement_slots": 1}, "lost announcement"),
    ],
)
def test_each_part_of_the_protocol_is_needed(weakening, complaint):
    with pytest.raises(BrokenProgram, match=complaint):
        check_rounds([LowLatencyRound(3)] * 4, RoundProtocol(**weakening))


def test_every_piece_has_room_in_its_owners_part():
    rng = random.Random(0)
    for mode, _ in itertools.product(inbox.MODES, range(100)):
        ranks, size = rng.randint(2, inbox.MOST_RANKS), rng.choice([2, 4])
        sizes = tuple(rng.randint(0, 9) for _ in range(ranks))
        layout = inbox.layout_of(
            problem := Problem("scatter", sizes, rng.randint(1, 3000)), mode, size
        )
        assert problem.full_extent * size <= 16 * layout.row_vectors <= 512 * layout.row_pieces
        pieces = range(sum(sizes) * layout.row_pieces)
        owned = {"one-shot": len(pieces), "two-shot": len(pieces[::ranks])}
        assert layout.part_bytes == 512 * owned.get(mode, max(sizes) * layout.row_pieces)
        assert (
            layout.used_bytes
            == ranks * layout.part_bytes + (mode == "two-shot") * layout.second_trip
        )
