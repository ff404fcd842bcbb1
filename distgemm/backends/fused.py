"""The `hopper` backend: one persistent launch covers all of a program's products."""

import torch

from ..cuda import round_kernels
from ..cuda.matrices import EpilogueArgument
from ..epilogue import IDENTITY
from ..hopper.config import TILE_K, KernelConfig, Tiling
from ..hopper.launch import GemmLaunch, addressable, variant_of
from ..transport.base import Round
from ..transport.mapped import MappedRound
from .stepwise import keep_gathered
from .tables import Tables
from .work import Tensors, Work

_PREFETCHED_BYTES = 24 << 20  # what L2 can be trusted to keep


class _Fused:
    """Prepared for work that is laid out like its example."""

    def __init__(self, round: MappedRound, example: Work) -> None:
        self.round, self._copies = round, round.program.copies
        self._gemm: GemmLaunch | None = None
        a, bs = self.operands(example)
        self.loadable = addressable(a, bs) if example.outputs else (a, bs)
        self._repacks = self.loadable[0] is not a or self.loadable[1] is not bs
        self.needs_only_addresses = (
            round.fix_layouts(example.shard, example.results()) and not self._repacks
        )

    def operands(self, work: Work) -> tuple[torch.Tensor, Tensors]:
        return work.a, work.bs

    def loadable_operands(self, work: Work) -> tuple[torch.Tensor, Tensors]:
        return addressable(*self.operands(work)) if self._repacks else self.operands(work)

    def install(self, gemm: GemmLaunch, tables: Tables) -> None:
        transport = self.round.transport
        gemm.arguments.tables = self.round.finish_arguments.tables = tables.upload()
        gemm.arguments.tiles = tables.cluster_tiles
        gemm.size_grid(transport.gpu, transport.sms)
        self.round.begin_arguments.words = tables.words
        del self.loadable

    def __call__(self, call: int, work: Work) -> None:
        round = self.round
        # Everything that needs an SM or the host comes before the kernel that spins.
        a, bs = self.loadable_operands(work)
        round.begin(call, work.shard)
        if self._copies:
            round.send_copies(self._copies)
        if self._gemm is not None:
            self._gemm(a, bs, work.outputs, work.epilogue)
        if work.gathered is not None:
            keep_gathered(round, work.gathered)
        round.finish(work.results())


class FusedGather(_Fused):
    """Copy engines move the shards while the kernel waits for each as it needs it."""

    def __init__(self, round: MappedRound, tiling: Tiling, example: Work) -> None:
        program = round.program
        assert program.staged is not None
        self._gathered = round.layers(program.staged.buffer)[0]
        super().__init__(round, example)
        if outputs := example.outputs:
            (a, bs), epilogue = self.loadable, example.epilogue
            variant = variant_of("gather", a, bs, outputs[0].dtype, epilogue, len(outputs))
            config = KernelConfig(tiling, variant)
            panels = [b.shape[1] for b in (bs[:1] if variant.gated else bs)]
            tables = Tables(round, config, round.transport.sms)
            tables.lay_gather([a.shape[0]] if example.gathers_b else panels, example.gathers_b)
            self._gemm = GemmLaunch(config, a, bs, outputs, epilogue)
            self.install(self._gemm, tables)
            if not example.gathers_b:
                columns = min(round.transport.sms * tiling.tile_n, sum(b.shape[1] for b in bs))
                steps = _PREFETCHED_BYTES // (columns * tiling.splits * TILE_K * 2)
                self._gemm.arguments.prefetched_steps = steps

    def operands(self, work: Work) -> tuple[torch.Tensor, Tensors]:
        return work.with_gathered(self._gathered)[:2]


class FusedReduction(_Fused):
    """The kernel stores its tiles into their owners' memory, and adds what arrives meanwhile."""

    def __init__(self, round: MappedRound, tiling: Tiling, example: Work) -> None:
        super().__init__(round, example)
        a, bs = self.loadable
        config = KernelConfig(tiling, variant_of("scatter", a, bs, round.dtype, IDENTITY, 1))
        tables = Tables(round, config, round.transport.sms)
        tables.lay_reduction()
        self._gemm = GemmLaunch(config, a, bs, example.outputs, example.epilogue)
        self.install(self._gemm, tables)
        self._epilogue = EpilogueArgument(round.finish_arguments.epilogue, example.epilogue)
        round.finish_with(round_kernels.blocks_for(tables.pieces))

    def __call__(self, call: int, work: Work) -> None:
        self._epilogue.update(work.epilogue)
        super().__call__(call, work)


def fuse(round: Round, tiling: Tiling, example: Work) -> FusedGather | FusedReduction:
    assert isinstance(round, MappedRound)
    return (FusedGather if round.program.problem.collective == "gather" else FusedReduction)(
        round, tiling, example
    )
