"""What a distributed operation is measured against, on the same group and link.

They run on an eager frame, where a step runs as it is added.
"""

import functools

import torch
from cuda.bindings import driver as cu

from ...comm.device import DeviceRound
from ...comm.mapped import MappedRound
from ...cuda.driver import check
from ...cuda.streams import Streams
from ...runtime.stepwise import Steps
from ...schedules.program import Buffer, Product, Sum
from ...spec.epilogue import Epilogue

_second_stream = functools.cache(Streams.new_stream)


class WithTorchSums(Steps):
    """A baseline on a GPU: none of the arithmetic is ours."""

    def add_layers(self, buffer: Buffer, output: torch.Tensor, epilogue: Epilogue) -> None:
        layers = self.round.layers(buffer)
        if not epilogue.is_identity:
            epilogue.apply([layers.sum(0, dtype=torch.float32)], [output])
        elif len(layers) == 1:
            output.copy_(layers[0])
        else:
            torch.sum(layers, 0, out=output)


class TwoStreams(WithTorchSums):
    """A cuBLAS call for each shard, on two streams in turn, as async-TP and TransformerEngine do.

    Its streams wait for flags by themselves: a waiting kernel would keep an SM from cuBLAS.
    """

    round: DeviceRound

    def bind_actions(self, actions: list[Product | Sum]) -> None:
        round, streams = self.round, self.round.transport.streams
        main, second = round.stream, _second_stream(streams)
        streams.follow(second, main)
        for index, action in enumerate(actions):
            if isinstance(action, Sum):
                streams.follow(main, second)
            round.stream = second if isinstance(action, Product) and index % 2 else main
            if type(round) is MappedRound:  # events order NCCL's chunks, and a rig's
                for chunk in action.reads:
                    if chunk.travels:
                        flag = round.transport.flag_of(chunk)
                        check(cu.cuStreamWaitValue32(round.stream, flag, 1, 0))
            else:
                round.wait(self.frame, action.reads)
            with streams.using(round.stream):
                self.bind_action(action)
        round.stream = main
        streams.follow(main, second)
