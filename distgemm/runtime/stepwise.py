"""Binds a program one action after another, with a local GEMM for each product."""

import torch

from ..comm.transport import DATA_OFFSET, Round
from ..schedules.program import Action, Box, Buffer, Copy, Product, Sum
from ..schedules.tables import describe_sum, pieces_of
from ..spec.epilogue import Epilogue
from ..spec.frame import Frame
from ..spec.matrices import Matrices, Multiply


class Steps:
    def __init__(self, frame: Frame, round: Round, multiply: Multiply, matrices: Matrices) -> None:
        self.frame, self.round, self._multiply, self._matrices = frame, round, multiply, matrices

    def bind(self) -> None:
        frame, round, matrices = self.frame, self.round, self._matrices
        round.begin(frame, matrices.sent())
        round.send_copies(frame)
        self.bind_actions([act for act in round.program.actions if not isinstance(act, Copy)])
        if matrices.gathered is not None:
            keep_gathered(frame, round, matrices.gathered)
        round.finish(frame, matrices.results())
        matrices.normalise(frame)

    def bind_actions(self, actions: list[Product | Sum]) -> None:
        for action in actions:
            self.round.wait(self.frame, action.reads)
            self.bind_action(action)

    def bind_action(self, action: Product | Sum) -> None:
        if isinstance(action, Sum):
            self._add(action)
        elif self.round.program.problem.collective == "gather":
            self._multiply_gathered(action)
        elif self._is_ready_to_send():
            self._deliver(self._matrices.a[action.box.slices(Box(0, 0, 0, 0))], action, False)
        else:
            self._multiply_partial(action.box, partial := self._target_of(action))
            self._deliver(partial, action, _in_place(action))

    def _is_ready_to_send(self) -> bool:
        a = self._matrices.a
        return not self._matrices.bs and a.dtype == self.round.dtype and a.is_contiguous()

    def _multiply_partial(self, box: Box, partial: torch.Tensor) -> None:
        a, bs, _, epilogue, *_ = self._matrices
        # Scales and sparse weights come in blocks of columns, so a product starts where one does.
        extra = box.left % epilogue.encoding.column_grain
        rows, columns = slice(box.top, box.bottom), slice(box.left - extra, box.right)
        wider = self.frame.empty((box.rows, box.columns + extra), partial.dtype) if extra else None
        a, bs = (a[rows], [bs[0][:, columns]]) if bs else (a[rows, columns], [])
        outputs = [partial if wider is None else wider]
        epilogue = epilogue.of_partials().within(rows, columns)
        self._multiply(self.frame, Matrices(a, bs, outputs, epilogue))
        if wider is not None:
            self.frame.copy(partial, wider[:, extra:])

    def _multiply_gathered(self, action: Product) -> None:
        whole = self._matrices
        if not whole.outputs:
            return
        part, everything = slice(action.box.top, action.box.bottom), slice(None)
        region = (everything, part) if whole.gathers_b else (part, everything)
        outputs = [output[region] for output in whole.outputs]
        own = whole._replace(outputs=outputs, epilogue=whole.epilogue.within(*region))
        rows = self.round.layers(action.reads[0].buffer)[0, part]
        self._multiply(self.frame, own.with_gathered(rows))

    def _add(self, action: Sum) -> None:
        buffer, program = action.reads[0].buffer, self.round.program
        if action.writes:
            self.add_layers(
                buffer, total := self._target_of(action), self._matrices.epilogue.of_partials()
            )
            self._deliver(total, action, _in_place(action))
        else:
            region = action.box.slices(program.problem.result(program.rank))
            output, epilogue = self._matrices.outputs[0], self._matrices.epilogue
            self.add_layers(buffer, output[region], epilogue.within(*region))

    def add_layers(self, buffer: Buffer, output: torch.Tensor, epilogue: Epilogue) -> None:
        add_layers(self.frame, self.round, buffer, output, epilogue)

    def _target_of(self, action: Action) -> torch.Tensor:
        if _in_place(action):
            return self.round.view(action.writes[-1])
        return self.frame.empty((action.box.rows, action.box.columns), self.round.dtype)

    def _deliver(self, values: torch.Tensor, action: Action, in_place: bool) -> None:
        for chunk in action.writes[: -1 if in_place else None]:
            part = values[chunk.box.slices(action.box)]
            if chunk.travels:
                self.round.send(self.frame, part, chunk)
            else:
                self.frame.copy(self.round.view(chunk), part)


def _in_place(action: Action) -> bool:
    last = action.writes[-1]
    return not last.travels and last.box == action.box


def add_layers(
    frame: Frame, round: Round, buffer: Buffer, output: torch.Tensor, epilogue: Epilogue
) -> None:
    """Adds the buffer's layers in order, in fp32, and applies the epilogue."""
    if round.transport.gpu is None:
        frame.call(Epilogue.apply_to_sum, epilogue, round.layers(buffer), output)
        return
    from ..comm.device import DeviceRound
    from ..cuda import arguments, round_kernels
    from ..cuda.launch import Launch, takes_a_copy

    assert isinstance(round, DeviceRound)
    size, rows = round.dtype.itemsize, buffer.box.rows
    source = round.transport.window.base + DATA_OFFSET + buffer.offset * size
    pieces = pieces_of(rows, fields := describe_sum(buffer, size))
    entry = arguments.Sum(source, rows=rows, pieces=pieces, **fields)
    entry.copies = buffer.layers == 1 and takes_a_copy(output, round.dtype, epilogue)
    launch = Launch(arguments.AddArguments(entry))
    launch.place(launch.argument.result, output)
    launch.place_epilogue(epilogue)
    frame.add(round.configured(launch, round.kernels.add, round_kernels.blocks_for(pieces)))


def keep_gathered(frame: Frame, round: Round, gathered: torch.Tensor) -> None:
    program = round.program
    assert program.staged is not None
    round.wait(frame, program.shards)
    frame.copy(gathered, round.layers(program.staged.buffer)[0])
