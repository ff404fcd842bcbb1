"""Each test weakens the protocol between rounds, and expects its checker to say what fails."""

import pytest

from distgemm.schedules.program import Copy
from distgemm.schedules.rounds import RoundProtocol, check_rounds
from tests.schedules.breaking import (
    DIRECT,
    NOTHING,
    REGATHER,
    RING,
    ROTATE,
    TWO_SHOT,
    add_arrival,
    append,
    build,
    change_buffer,
    raises,
    reorder,
)


def with_unread_arrival(programs):
    staged = programs[1].staged
    programs, chunk = add_arrival(programs, 0, staged.box, sender=1)
    return append(programs, 1, Copy(staged.box, (staged,), (chunk,)))


class TestRounds:
    @pytest.mark.parametrize(
        ("weakened", "rounds", "message"),
        [
            (
                {"clears_flags": False},
                [DIRECT, ROTATE],
                "stale flag: round 0, rank ... writes ..., which may satisfy round 1",
            ),
            (
                {"clears_flags": False},
                [DIRECT, NOTHING, RING],
                "stale flag: round 0, rank ... writes ..., which may satisfy round 2",
            ),
            (
                {"clears_before_announcing": False},
                [DIRECT],
                "lost flag: round 0, rank 0, action 0 (Product [4:8, 0:8]) writes "
                "chunk [4:8, 0:8] (rank 1, flag 0), and rank 1 may clear the flag afterwards",
            ),
            (
                {"waits_for_announcements": False},
                [ROTATE],
                "lost flag: round 0, rank 0, ..., and rank 2 may clear the flag afterwards",
            ),
            (
                {"announcement_slots": 1},
                [NOTHING, DIRECT],
                "lost announcement: rank 0 may announce round 1 "
                "before rank 1 has heard it announce round 0",
            ),
            (
                {"stages_before_actions": False},
                [ROTATE],
                "read before arrival: round 0, rank 0, action 0 (Copy [0:4, 0:8]) reads ... "
                "before round 0, rank 0 stages chunk [0:4, 0:8] (rank 0, no flag)",
            ),
            (
                {"waits_for_copies": False},
                [ROTATE, ROTATE],
                "overwrite before release: round 1, rank 0 stages chunk [0:4, 0:8] ... "
                "while round 0, rank 0, action 0 (Copy [0:4, 0:8]) reads ...",
            ),
            (
                {"waits_for_kernels": False},
                [DIRECT, RING],
                "overwrite before release: round 1, rank ... writes ... "
                "while round 0, rank ..., action 3 (Sum ...) reads ...",
            ),
            (
                {"waits_for_arrivals": False},
                [with_unread_arrival(ROTATE), DIRECT],
                "stale flag: round 0, rank 1, action 5 (Copy [4:8, 0:8]) writes "
                "chunk [4:8, 0:8] (rank 0, flag 2), which may satisfy round 1",
            ),
            (
                {"waits_for_arrivals": False},
                [with_unread_arrival(ROTATE), build("gather", "rotate", (100, 4, 4))],
                "overwrite before release: round 1, rank 0 stages chunk [0:100, 0:8] ... "
                "while round 0, rank 1, action 5 (Copy [4:8, 0:8]) writes ...",
            ),
            (
                {"waits_for_copies": False},
                [REGATHER, REGATHER],
                "overwrite before release: round 1, rank 0 stages chunk [0:4, 0:8] ... "
                "while round 0, rank 0, action 0 (Copy [0:4, 0:8]) reads ...",
            ),
            (
                {"waits_for_kernels": False},
                [REGATHER, ROTATE],
                "overwrite before release: round 1, rank 0 stages chunk [0:4, 0:8] ... "
                "while round 0, rank 0 keeps chunk [0:4, 0:8] (rank 0, no flag)",
            ),
            (
                {"stages_before_actions": False},
                [build("scatter", "direct", (4,), regathers=True)],
                "read before arrival: round 0, rank 0 keeps ... before round 0, rank 0 stages ...",
            ),
        ],
    )
    def test_each_ingredient_is_needed(self, weakened, rounds, message):
        check_rounds(rounds)
        with raises(message):
            check_rounds(rounds, RoundProtocol(**weakened))

    def test_unordered_rounds_pass_if_they_use_different_memory(self):
        moved = ROTATE
        for rank in range(3):
            moved = change_buffer(moved, rank, 0, offset=96)
        check_rounds([ROTATE, moved], RoundProtocol(waits_for_copies=False))

    def test_arrivals_that_are_read_need_no_further_wait(self):
        check_rounds([ROTATE, TWO_SHOT, RING, ROTATE], RoundProtocol(waits_for_arrivals=False))

    def test_keeping_a_regathered_matrix_waits_for_its_shards(self):
        check_rounds([REGATHER, REGATHER, ROTATE], RoundProtocol(waits_for_arrivals=False))

    def test_each_round_is_checked_by_itself(self):
        with raises("round 1, rank 0: never writes chunk [4:8, 0:8] (rank 1, flag 0)"):
            check_rounds([DIRECT, reorder(DIRECT, 0, 1, 2, 3)])

    def test_ranks_stay_the_same(self):
        with raises("round 1 has 2 ranks, not 3"):
            check_rounds([DIRECT, build("scatter", "direct", (4, 4))])
