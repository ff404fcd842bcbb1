"""Each test breaks correct programs in one way, and expects the checker to say how."""

from dataclasses import replace

import pytest

from distgemm.schedules.checker import check
from distgemm.schedules.program import Box, Buffer, Chunk, Copy, Product, Sum
from tests.schedules.breaking import (
    DIRECT,
    GATHER_FIRST,
    ONE_SHOT,
    REGATHER,
    RING,
    ROTATE,
    TWO_SHOT,
    append,
    build,
    change,
    change_action,
    change_buffer,
    change_chunk,
    map_chunks,
    rejects,
    reorder,
)


class TestRanks:
    @pytest.mark.parametrize("count", [0, 2])
    def test_missing_program(self, count):
        rejects(DIRECT[:count], f"each rank needs one program, but there are {count}")

    def test_programs_out_of_order(self):
        rejects(DIRECT[::-1], "rank 0: has the program of another rank or problem")

    def test_different_problems(self):
        rejects([*DIRECT[:2], ROTATE[2]], "rank 2: has the program of another rank or problem")


class TestMemory:
    @pytest.mark.parametrize(
        "fields",
        [{"box": Box(4, 9, 0, 8)}, {"box": Box(8, 4, 8, 0)}, {"layer": 3}, {"layer": -1}],
    )
    def test_chunk_outside_its_buffer(self, fields):
        broken = change_chunk(DIRECT, 1, 2, **fields)
        rejects(broken, "rank 1: chunk ... (rank 1, flag 2) lies outside its buffer")

    def test_too_little_memory(self):
        rejects(
            change(DIRECT, 1, elements=95),
            "rank 1: the buffer of [4:8, 0:8] at 0 lies outside the 95 shared elements",
        )
        check(change(DIRECT, 1, elements=96))

    def test_negative_offset(self):
        rejects(change_buffer(DIRECT, 0, 0, offset=-8), "rank 0: ... at -8 lies outside the ...")

    def test_overlapping_buffers(self):
        rejects(
            change_buffer(TWO_SHOT, 0, 3, offset=88),
            "rank 0: the buffer of [0:12, 0:8] at 88 overlaps the one that ends at 96",
        )
        check(change_buffer(TWO_SHOT, 0, 3, offset=96))

    def test_misaligned_buffer(self):
        rejects(change_buffer(DIRECT, 0, 0, offset=4), "rank 0: ... is not aligned to 8 elements")

    def test_overlapping_writes(self):
        rejects(
            change_chunk(DIRECT, 0, 1, layer=2),
            "rank 0: chunk [0:4, 0:8] (rank 0, flag 1) overlaps chunk [0:4, 0:8] (rank 0, flag 2)",
        )

    def test_write_over_the_staged_shard(self):
        rejects(
            change_chunk(ROTATE, 0, 0, box=Box(3, 8, 0, 8)),
            "rank 0: chunk [3:8, 0:8] (rank 0, flag 0) overlaps chunk [0:4, 0:8] (rank 0, no flag)",
        )

    def test_arrival_in_another_ranks_memory(self):
        rejects(
            change(DIRECT, 0, arrivals=DIRECT[1].arrivals),
            "rank 0: lists chunk [4:8, 0:8] (rank 1, flag 0) of another rank's memory",
        )


class TestFlags:
    def test_shared_flag(self):
        rejects(
            change_chunk(DIRECT, 0, 1, flag=0),
            "rank 0: arrivals[1] is chunk [0:4, 0:8] (rank 0, flag 0)",
        )

    def test_arrival_without_a_flag(self):
        rejects(change_chunk(DIRECT, 0, 1, flag=None), "rank 0: arrivals[1] is ... no flag)")

    def test_empty_arrival(self):
        broken = change_chunk(DIRECT, 0, 1, box=Box(0, 0, 0, 8))
        rejects(broken, "rank 0: ... flag 1) is empty, so no tile raises its flag")

    def test_staged_shard_with_a_flag(self):
        broken = change(ROTATE, 0, staged=ROTATE[0].staged._replace(flag=0))
        rejects(broken, "rank 0: staging raises no flag, but ... has one")

    def test_unwritten_arrival(self):
        rejects(
            reorder(DIRECT, 0, 1, 2, 3), "rank 0: never writes chunk [4:8, 0:8] (rank 1, flag 0)"
        )

    def test_arrival_written_twice(self):
        rejects(
            reorder(ROTATE, 0, 0, 0, 1, 2, 3, 4),
            "rank 0, action 1 (Copy [0:4, 0:8]): writes chunk [0:4, 0:8] (rank 2, flag 0) "
            "a second time",
        )

    def test_wrong_sender(self):
        broken = change_chunk(DIRECT, 1, 0, sender=2)
        rejects(broken, "rank 0, action 0 ...: writes ... (rank 1, flag 0) of sender 2")

    def test_ends_disagree_on_a_chunk(self):
        broken = change_action(DIRECT, 0, 0, writes=(DIRECT[1].arrivals[0]._replace(step=7),))
        rejects(broken, "rank 0, action 0 ...: writes ... (rank 1, flag 0), which is no arrival")

    def test_remote_read(self):
        broken = change_action(ROTATE, 0, 3, reads=(ROTATE[1].staged,))
        rejects(broken, "rank 0, action 3 ...: reads ... (rank 1, no flag), which is not local")

    @pytest.mark.parametrize("flag", [None, 1, 5])
    def test_read_behind_the_wrong_flag(self, flag):
        broken = change_action(ROTATE, 0, 3, reads=(ROTATE[0].arrivals[0]._replace(flag=flag),))
        rejects(broken, "rank 0, action 3 ...: reads chunk [4:8, 0:8] ..., which never arrives")

    @pytest.mark.parametrize("box", [Box(4, 4, 0, 8), Box(8, 4, 8, 0)])
    def test_empty_action(self, box):
        rejects(append(ROTATE, 0, Product(box, (), ())), "rank 0, action 5 ...: is empty")


class TestSteps:
    def test_two_senders_to_one_receiver(self):
        broken = change_chunk(change_chunk(DIRECT, 0, 1, step=9), 0, 2, step=9)
        rejects(broken, "rank 0: receives both ... flag 1) and ... flag 2) at step 9")

    def test_two_receivers_of_one_sender(self):
        broken = change_chunk(change_chunk(DIRECT, 1, 0, step=9), 2, 0, step=9)
        rejects(
            broken, "rank 0: sends both ... (rank 1, flag 0) and ... (rank 2, flag 0) at step 9"
        )


class TestDeadlock:
    def test_sum_queued_behind_its_own_reader(self):
        rejects(
            reorder(TWO_SHOT, 0, 0, 1, 2, 4, 3),
            "deadlock in the fused kernel's queues: ...rank 0, action 3 (Sum [0:12, 0:8]) "
            "waits for rank 0, action 4 (Sum [0:4, 0:8])...",
        )

    def test_sum_before_its_own_product(self):
        rejects(
            reorder(DIRECT, 0, 0, 1, 3, 2),
            "deadlock when actions run one by one: ...rank 0, action 2 (Sum [0:4, 0:8]) "
            "waits for rank 0, action 3 (Product [0:4, 0:8])...",
        )

    def test_two_ranks_multiply_before_they_send(self):
        broken = reorder(reorder(GATHER_FIRST, 0, 2, 0, 1), 1, 2, 0, 1)
        rejects(
            broken,
            "deadlock when actions run one by one: ...rank 0, action 0 (Product [0:12, 0:8]) "
            "waits for rank 1, action ...",
        )

    def test_sends_out_of_step_order(self):
        rejects(
            reorder(DIRECT, 0, 1, 0, 2, 3),
            "deadlock over NCCL: rank 0, action 1 ... at step 0, after sending ... of step 1",
        )

    def test_read_before_the_send_of_its_step(self):
        rejects(
            reorder(ROTATE, 0, 3, 0, 1, 2, 4),
            "deadlock over NCCL: rank 0, action 1 ... at step 0, after reading ... of step 0",
        )

    def test_read_between_sends_is_allowed(self):
        check(reorder(ROTATE, 0, 0, 3, 1, 2, 4))

    def test_sum_passed_on_in_the_step_it_arrives(self):
        broken = map_chunks(build("scatter", "ring", (4, 0, 0)), lambda c: c._replace(step=0))
        rejects(
            broken,
            "deadlock over NCCL: rank 2, action 1 (Sum ... at step 0, after reading ... of step 0",
        )


class TestGather:
    def test_rows_left_out(self):
        rejects(
            reorder(ROTATE, 0, 0, 1, 2, 4),
            "rank 0: its products cover element (4, 0) 0 times instead of 1",
        )

    def test_rows_multiplied_twice_and_others_never(self):
        rejects(
            reorder(ROTATE, 0, 0, 1, 2, 3, 3),
            "rank 0: its products cover element (4, 0) 2 times instead of 1",
        )

    def test_product_that_skips_a_wait(self):
        rejects(
            change_action(GATHER_FIRST, 0, 2, reads=GATHER_FIRST[0].actions[2].reads[:2]),
            "rank 0, action 2 ...: its reads cover element (8, 0) 0 times instead of 1",
        )

    def test_product_that_skips_a_slab(self):
        programs = build("gather", "rotate", (4, 4), 512, slabs=2)
        rejects(
            change_action(programs, 0, 3, reads=programs[0].arrivals[:1]),
            "rank 0, action 3 ...: its reads cover element (4, 256) 0 times instead of 1",
        )

    def test_product_that_waits_for_another_shard(self):
        rejects(
            change_action(ROTATE, 0, 4, reads=ROTATE[0].arrivals[:1]),
            "rank 0, action 4 ...: its reads cover element (4, 0) 1 times instead of 0",
        )

    def test_reads_out_of_order(self):
        broken = change_action(GATHER_FIRST, 0, 2, reads=GATHER_FIRST[0].actions[2].reads[::-1])
        rejects(broken, "rank 0, action 2 ...: must list its reads in the order of their arrival")

    def test_product_over_part_of_k(self):
        broken = change_action(ROTATE, 0, 2, box=Box(0, 4, 0, 4))
        rejects(broken, "rank 0, action 2 ...: must span all of K")

    def test_shard_in_a_buffer_of_its_own(self):
        broken = change_chunk(ROTATE, 0, 0, buffer=Buffer(0, 256, Box(4, 8, 0, 8), 1))
        rejects(broken, "rank 0, action 3 ...: must read the one buffer that tiles lie over")

    def test_nothing_staged(self):
        broken = change(build("gather", "rotate", (4, 0)), 1, staged=None)
        rejects(broken, "rank 1: must stage its own block [4:4, 0:8]")

    def test_part_of_the_block_staged(self):
        staged = ROTATE[0].staged
        short = staged._replace(box=Box(0, 3, 0, 8))
        broken = map_chunks(ROTATE, lambda chunk: short if chunk == staged else chunk)
        rejects(broken, "rank 0: must stage its own block [0:4, 0:8]")

    @pytest.mark.parametrize("fields", [{"box": Box(4, 8, 0, 8)}, {"reads": ()}])
    def test_copy_of_what_the_rank_does_not_own(self, fields):
        broken = change_action(ROTATE, 0, 0, **fields)
        rejects(broken, "rank 0, action 0 ...: must read from the staged shard [0:4, 0:8]")

    def test_shard_sent_to_another_owners_place(self):
        broken = change_chunk(ROTATE, 0, 0, box=Box(8, 12, 0, 8))
        broken = change_chunk(broken, 0, 1, box=Box(4, 8, 0, 8))
        broken = change_action(broken, 0, 3, box=Box(8, 12, 0, 8))
        broken = change_action(broken, 0, 4, box=Box(4, 8, 0, 8))
        rejects(
            broken,
            "rank 1, action 0 (Copy ...): writes chunk [8:12, 0:8] ..., which is not its box",
        )

    @pytest.mark.parametrize(("position", "kind"), [(2, Sum), (0, Product)])
    def test_action_of_a_reduction(self, position, kind):
        broken = change_action(ROTATE, 0, position, kind)
        rejects(broken, "rank 0, ...: a gather has no sums, and only its copies write chunks")


class TestReduction:
    def test_tile_computed_twice(self):
        rejects(
            append(DIRECT, 0, Product(Box(5, 6, 2, 3), (), ())),
            "rank 0: its products cover element (5, 2) 2 times instead of 1",
        )

    def test_product_writes_what_it_did_not_compute(self):
        broken = change_action(DIRECT, 0, 0, box=Box(8, 12, 0, 8))
        broken = change_action(broken, 0, 1, box=Box(4, 8, 0, 8))
        rejects(broken, "rank 0, action 0 ...: writes chunk [4:8, 0:8] ... outside its box")

    def test_result_never_written(self):
        rejects(
            reorder(DIRECT, 1, 0, 1, 2),
            "rank 1: its final sums cover element (4, 0) 0 times instead of 1",
        )

    def test_result_written_twice(self):
        rejects(
            reorder(DIRECT, 1, 0, 1, 2, 3, 3),
            "rank 1: its final sums cover element (4, 0) 2 times instead of 1",
        )

    def test_result_of_another_rank(self):
        broken = [replace(program, problem=DIRECT[0].problem) for program in ONE_SHOT]
        rejects(broken, "rank 0: its final sums cover element (4, 0) 1 times instead of 0")

    def test_sum_that_skips_a_wait(self):
        rejects(
            change_action(DIRECT, 0, 3, reads=DIRECT[0].arrivals[:2]),
            "rank 0, action 3 ...: its reads in layer 2 cover element (0, 0) 0 times instead of 1",
        )

    def test_layer_filled_in_part(self):
        rejects(
            change_chunk(DIRECT, 0, 1, box=Box(0, 4, 0, 7)),
            "rank 0, action 3 ...: its reads in layer 1 cover element (0, 7) 0 times instead of 1",
        )

    @pytest.mark.parametrize(
        "broken",
        [
            change_action(DIRECT, 0, 3, reads=()),
            change_action(DIRECT, 0, 3, box=Box(0, 2, 0, 8)),
            change_chunk(DIRECT, 0, 1, buffer=Buffer(0, 256, Box(0, 4, 0, 8), 3)),
        ],
        ids=["no reads", "smaller box", "two buffers"],
    )
    def test_sum_that_is_not_of_one_whole_buffer(self, broken):
        rejects(broken, "rank 0, action 3 ...: its reads must lie in one buffer that has its box")

    def test_sum_written_to_another_box(self):
        rejects(
            change_chunk(TWO_SHOT, 1, 3, box=Box(0, 3, 0, 8)),
            "rank 0, action 3 ...: writes chunk [0:3, 0:8] (rank 1, flag 3), which is not its box",
        )

    def test_sum_written_with_another_pitch(self):
        broken = change_buffer(TWO_SHOT, 1, 3, box=Box(0, 12, 0, 16))
        rejects(broken, "rank ...: chunk ... (rank 1, ...) must have its pitch and whole rows")

    def test_sum_whose_padding_would_cover_its_neighbour(self):
        broken = build("all-reduce", "two-shot", (3, 3), axis=1)
        rejects(broken, "rank ...: chunk ... must have its pitch and whole rows")

    def test_partial_dropped(self):
        broken = change_action(DIRECT, 0, 3, reads=DIRECT[0].arrivals[:2])
        broken = change_action(broken, 2, 0, writes=())
        broken = change(broken, 0, arrivals=DIRECT[0].arrivals[:2])
        rejects(
            change_buffer(broken, 0, 0, layers=2),
            "rank 0, action 3 (Sum [0:4, 0:8]): [0:4, 0:8] has rank 2's partial 0 times",
        )

    def test_partial_added_twice_at_an_earlier_hop(self):
        broken = change_buffer(RING, 0, 0, layers=3)
        received, own = broken[0].actions[2].reads
        again = own._replace(layer=2, flag=len(broken[0].arrivals))
        broken = change(broken, 0, arrivals=(*broken[0].arrivals, again))
        broken = change_action(broken, 0, 1, writes=(own, again))
        rejects(
            change_action(broken, 0, 2, reads=(received, own, again)),
            "rank 1, action 4 (Sum [4:8, 0:8]): [4:8, 0:8] has rank 0's partial 2 times",
        )

    @staticmethod
    def swap_layers_on_rank_1(programs):
        return change_chunk(change_chunk(programs, 1, 0, layer=2), 1, 2, layer=0)

    def test_ranks_add_in_different_orders(self):
        rejects(
            self.swap_layers_on_rank_1(ONE_SHOT),
            "rank 1: adds [0:12, 0:8] as (2, 1, 0), but rank 0 as (0, 1, 2)",
        )

    @pytest.mark.parametrize("programs", [DIRECT, TWO_SHOT], ids=["direct", "two-shot"])
    def test_the_only_rank_that_adds_a_block_may_choose_the_order(self, programs):
        check(self.swap_layers_on_rank_1(programs))

    def test_one_rank_keeps_a_total_that_the_others_get_rounded(self):
        programs = build("all-reduce", "two-shot", (4, 0))
        broadcast = programs[0].actions[1]
        broken = change_action(programs, 0, 2, reads=broadcast.reads)
        rejects(broken, "rank 1: adds [0:4, 0:8] as ((0, 1),), but rank 0 as (0, 1)")

    @pytest.mark.parametrize(
        "broken",
        [
            change_action(DIRECT, 0, 3, Copy),
            change_action(DIRECT, 0, 2, reads=DIRECT[0].arrivals[1:2]),
        ],
        ids=["copy", "product that reads"],
    )
    def test_action_of_a_gather(self, broken):
        rejects(broken, "rank 0, ...: a reduction has no copies, and only its sums read chunks")

    def test_staged_shard(self):
        box = Box(0, 4, 0, 8)
        broken = change(DIRECT, 0, staged=Chunk(Buffer(0, 256, box, 1), 0, box, 0, -1, None))
        rejects(broken, "rank 0: only a gather or a regather stages a shard")


class TestBatches:
    # Each rank multiplies the first shard to arrive between its two copies.
    INTERLEAVED = tuple(reorder(ROTATE, rank, 0, 3, 1, 2, 4)[rank] for rank in range(3))

    @pytest.mark.parametrize("steps", [{1}, {5}, {-1}, set()])
    def test_read_that_holds_up_the_rest_of_a_batch(self, steps):
        rejects(
            [replace(program, flag_steps=frozenset(steps)) for program in self.INTERLEAVED],
            "deadlock when actions run one by one: ...rank 0, action 1 (Product [4:8, 0:8]) "
            "waits for rank 1, action 2 (Copy [4:8, 0:8])...",
        )

    @pytest.mark.parametrize("steps", [None, frozenset({0}), frozenset({0, 1})])
    def test_read_between_batches_is_allowed(self, steps):
        check([replace(program, flag_steps=steps) for program in self.INTERLEAVED])

    def test_one_sender_that_flags_early_breaks_the_cycle(self):
        batched = [replace(program, flag_steps=frozenset({1})) for program in self.INTERLEAVED]
        check(change(batched, 1, flag_steps=None))

    def test_a_ring_cannot_hold_its_flags_back(self):
        batched = [replace(program, flag_steps=frozenset({99})) for program in RING]
        rejects(batched, "deadlock ...")


class TestTerms:
    @pytest.mark.parametrize("programs", [DIRECT, RING, ONE_SHOT, TWO_SHOT, REGATHER])
    @pytest.mark.parametrize("error", [-1, 1, 3])
    def test_any_wrong_count(self, programs, error):
        for chunk in programs[1].arrivals:
            if chunk not in programs[1].shards:
                terms = chunk.terms + error
                broken = change_chunk(programs, 1, chunk.flag, terms=terms)
                rejects(broken, f"rank ... (rank 1, flag {chunk.flag}) has terms={terms}, ...")

    def test_running_sum_of_other_ranks_than_those_before_the_sender(self):
        def mirror(chunk):
            buffer = chunk.buffer._replace(rank=2 - chunk.rank)
            return chunk._replace(buffer=buffer, sender=2 - chunk.sender)

        # Only the middle rank owns rows, so the mirrored ring still computes the right result.
        programs = map_chunks(build("scatter", "ring", (0, 4, 0)), mirror)
        rejects(
            [replace(program, rank=2 - program.rank) for program in reversed(programs)],
            "rank 2: ... has terms=2, which means the partials of ranks [1, 2], "
            "but [0:4, 0:8] holds those of [0, 2]",
        )


class TestRegather:
    @pytest.mark.parametrize("programs", [ROTATE, TWO_SHOT])
    def test_other_collective(self, programs):
        broken = [replace(p, problem=replace(p.problem, regathers=True)) for p in programs]
        rejects(broken, "only a scatter regathers, but the collective is ...")

    def test_nothing_staged(self):
        broken = [replace(program, problem=REGATHER[0].problem) for program in DIRECT]
        rejects(broken, "rank 0: must stage its own block [0:4, 0:8]")

    def test_shard_never_sent(self):
        programs = build("scatter", "direct", (4, 0), regathers=True)
        broken = change(reorder(programs, 0, 1, 2), 1, arrivals=())
        rejects(broken, "rank 1: its shards cover element (0, 0) 0 times instead of 1")

    def test_shard_sent_in_part(self):
        box = Box(4, 8, 0, 7)
        broken = change_action(change_chunk(REGATHER, 0, 0, box=box), 1, 0, box=box)
        rejects(broken, "rank 0: its shards cover element (4, 7) 0 times instead of 1")

    def test_shards_in_each_others_places(self):
        broken = change_chunk(REGATHER, 0, 0, box=Box(8, 12, 0, 8))
        broken = change_chunk(broken, 0, 1, box=Box(4, 8, 0, 8))
        rejects(broken, "rank 1, action 0 ...: writes chunk [8:12, 0:8] ..., which is not its box")

    def test_copy_of_what_the_rank_does_not_own(self):
        broken = change_action(REGATHER, 0, 0, box=Box(4, 8, 0, 8))
        rejects(broken, "rank 0, action 0 ...: must read from the staged shard [0:4, 0:8]")

    def test_shard_in_a_buffer_of_its_own(self):
        broken = change_chunk(REGATHER, 0, 0, buffer=Buffer(0, 256, Box(4, 8, 0, 8), 1))
        rejects(broken, "rank 1, action 0 ...: must write to the staged buffer, but has ...")

    def test_shard_in_another_layer(self):
        broken = change_chunk(change_buffer(REGATHER, 0, 0, layers=2), 0, 0, layer=1)
        rejects(broken, "rank 0: must gather into layer 0 of a buffer of [0:12, 0:8]")

    def test_buffer_larger_than_the_matrix(self):
        broken = change_buffer(REGATHER, 0, 0, box=Box(0, 13, 0, 8))
        rejects(broken, "rank 0: must gather into layer 0 of a buffer of [0:12, 0:8]")

    def test_partial_in_place_of_a_shard(self):
        broken = change_action(REGATHER, 1, 0, Product, reads=())
        rejects(broken, "rank 1, action 0 ...: must keep out of the staged buffer, but has ...")

    def test_sum_of_shards(self):
        total = Sum(Box(0, 12, 0, 8), (REGATHER[0].staged, *REGATHER[0].shards), ())
        broken = append(REGATHER, 0, total)
        rejects(broken, "rank 0, action 6 ...: must keep out of the staged buffer, but has ...")

    @pytest.mark.parametrize(("shift", "position"), [(2, 1), (-1, 2)])
    def test_step_on_the_wrong_side_of_zero(self, shift, position):
        rejects(
            map_chunks(REGATHER, lambda chunk: chunk._replace(step=chunk.step + shift)),
            f"rank 0, action {position} ..., but copies, and only they, come before step 0",
        )

    def test_copy_after_a_partial(self):
        rejects(reorder(REGATHER, 0, 0, 2, 1, 3, 4, 5), "deadlock over NCCL: rank 0, action 2 ...")

    def test_the_scatter_is_still_checked(self):
        rejects(
            reorder(REGATHER, 1, 0, 1, 2, 3, 4),
            "rank 1: its final sums cover element (4, 0) 0 times instead of 1",
        )
