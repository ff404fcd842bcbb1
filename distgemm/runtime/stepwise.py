"""Runs a program one action after another, with a local GEMM for each product.

This is the `cpu` and `portable` backends, and the `hopper` backend where it cannot fuse.
"""

import torch

from ..comm.transport import Round
from ..errors import DistGemmError
from ..schedules.program import Action, Box, Buffer, Copy, Product, Sum
from ..spec.epilogue import IDENTITY, Epilogue
from ..spec.work import Multiply, Work


class Stepwise:
    needs_only_addresses = False

    def __init__(self, round: Round, multiply: Multiply) -> None:
        self.round, self._multiply = round, multiply
        program = round.program
        self._copies = program.copies
        self._actions = [action for action in program.actions if not isinstance(action, Copy)]
        self._result = program.problem.result(program.rank)

    def __call__(self, call: int, work: Work) -> None:
        round = self.round
        round.begin(call, work.sent())
        if self._copies:
            round.send_copies(self._copies)
        try:
            self.run_actions(self._actions, work)
        except DistGemmError:
            for result in work.results():  # an unfinished result must not look valid
                result.fill_(torch.nan)
            raise
        if work.gathered is not None:
            keep_gathered(round, work.gathered)
        round.finish(work.results())

    def run_actions(self, actions: list[Product | Sum], work: Work) -> None:
        for action in actions:
            self.round.wait(action.reads)
            self.run(action, work)

    def run(self, action: Product | Sum, work: Work) -> None:
        if isinstance(action, Sum):
            self._add(action, work)
        elif self.round.program.problem.collective == "gather":
            self._multiply_gathered(action, work)
        else:
            partial = self._room_for(action)
            self._multiply_partial(action.box, work, partial)
            self._deliver(partial, action)

    def _multiply_partial(self, box: Box, work: Work, partial: torch.Tensor) -> None:
        # Scales and sparse weights come in blocks of columns, so a product starts where one does.
        extra = box.left % work.epilogue.encoding.column_grain
        rows, columns = slice(box.top, box.bottom), slice(box.left - extra, box.right)
        wider = partial.new_empty((box.rows, box.columns + extra)) if extra else partial
        epilogue = work.epilogue.of_partials().within(rows, columns)
        self._multiply(work.a[rows], [work.bs[0][:, columns]], [wider], epilogue)
        if extra:
            partial.copy_(wider[:, extra:])

    def _multiply_gathered(self, action: Product, work: Work) -> None:
        if not work.outputs:
            return
        part, everything = slice(action.box.top, action.box.bottom), slice(None)
        region = (everything, part) if work.gathers_b else (part, everything)
        work = work._replace(epilogue=work.epilogue.within(*region))
        work = work.with_gathered(self.round.layers(action.reads[0].buffer)[0, part])
        self._multiply(work.a, work.bs, [output[region] for output in work.outputs], work.epilogue)

    def _add(self, action: Sum, work: Work) -> None:
        buffer = action.reads[0].buffer
        if action.writes:
            total = self._room_for(action)
            self.add_layers(buffer, total, IDENTITY)
            self._deliver(total, action)
        else:
            region = action.box.slices(self._result)
            self.add_layers(buffer, work.outputs[0][region], work.epilogue.within(*region))

    def add_layers(self, buffer: Buffer, output: torch.Tensor, epilogue: Epilogue) -> None:
        self.round.add(buffer, output, epilogue)

    def _in_place(self, action: Action) -> bool:
        last = action.writes[-1]
        return not last.travels and last.box == action.box

    def _room_for(self, action: Action) -> torch.Tensor:
        if self._in_place(action):
            return self.round.view(action.writes[-1])
        box, device = action.box, self.round.transport.device
        return torch.empty((box.rows, box.columns), dtype=self.round.dtype, device=device)

    def _deliver(self, values: torch.Tensor, action: Action) -> None:
        for chunk in action.writes[: -1 if self._in_place(action) else None]:
            part = values[chunk.box.slices(action.box)]
            if chunk.travels:
                self.round.send(part, chunk)
            else:
                self.round.view(chunk).copy_(part)


def keep_gathered(round: Round, gathered: torch.Tensor) -> None:
    program = round.program
    assert program.staged is not None
    round.wait(program.shards)
    gathered.copy_(round.layers(program.staged.buffer)[0])
