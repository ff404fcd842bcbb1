"""Runs a program of `slabs`, around a caller who turns each slab's rows into partial results."""

from collections.abc import Callable, Sequence

import torch

from ..comm.transport import Round
from ..schedules.program import Box, Product, Sum
from ..spec.epilogue import IDENTITY
from ..spec.frame import EagerFrame
from .stepwise import add_layers

# Takes a slab's rows and their place among those of all slabs, and returns a row for each.
RowWise = Callable[[torch.Tensor, slice], torch.Tensor]


class Pipeline:
    """Call `run`, then `finish`. What is enqueued between them overlaps the last transfers.

    With nothing to exchange there is no `round`.
    """

    def __init__(self, round: Round | None, slabs: Sequence[Sequence[Box]]) -> None:
        self._round, self._slabs = round, slabs

    def run(self, shard: torch.Tensor, function: RowWise) -> torch.Tensor:
        """Returns all ranks' rows, slab after slab. They are valid until `finish`."""
        if (round := self._round) is None:
            self._whole_result = function(shard, slice(0, len(shard)))
            return shard
        program = round.program
        assert program.staged is not None
        self._frame = frame = EagerFrame(shard.device)
        round.begin(frame, shard)
        # Before anything that may load a kernel, which blocks the host while another one spins.
        round.send_copies(frame)

        by_rank = round.layers(program.staged.buffer)[0]
        by_slab = torch.empty_like(by_rank) if len(self._slabs) > 1 else by_rank
        products = [action for action in program.actions if isinstance(action, Product)]
        place = slice(0, 0)
        for boxes in self._slabs:
            place = slice(place.stop, place.stop + sum(box.rows for box in boxes))
            own = [product for product in products if product.box in boxes]
            round.wait(frame, own[0].reads)
            if by_slab is not by_rank:
                torch.cat([by_rank[box.top : box.bottom] for box in boxes], out=by_slab[place])
            parts = torch.split(function(by_slab[place], place), [box.rows for box in boxes])
            for _, _, (chunk,) in own:
                if chunk.travels:
                    round.send(frame, parts[boxes.index(chunk.box)], chunk)
                else:
                    round.view(chunk).copy_(parts[boxes.index(chunk.box)])
            for action in program.actions[program.actions.index(own[-1]) + 1 :]:
                if not (isinstance(action, Sum) and action.writes):
                    break
                self._add_for_host(round, action)
        return by_slab

    def _add_for_host(self, round: Round, action: Sum) -> None:
        frame, (box, reads, (chunk,)) = self._frame, action
        round.wait(frame, reads)
        shape = box.rows, box.columns
        total = frame.empty(shape, round.dtype) if chunk.travels else round.view(chunk)
        add_layers(frame, round, reads[0].buffer, total, IDENTITY)
        if chunk.travels:
            round.send(frame, total, chunk)

    def finish(self, dependents: Sequence[torch.Tensor] = ()) -> torch.Tensor:
        """This rank's rows of the sum. If the round failed, they and those matrices are NaN."""
        if (round := self._round) is None:
            return self._whole_result
        program, frame = round.program, self._frame
        block = program.problem.block(program.rank)
        result = frame.empty((block.rows, block.columns), round.dtype)
        for action in program.actions:
            if isinstance(action, Sum) and not action.writes:
                round.wait(frame, action.reads)
                part = result[action.box.slices(block)]
                add_layers(frame, round, action.reads[0].buffer, part, IDENTITY)
        round.finish(frame, [result, *dependents])
        return result
