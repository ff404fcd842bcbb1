"""The `hopper` backend: one persistent launch covers all of a program's products."""

from typing import Any

from ..comm.mapped import MappedRound
from ..comm.transport import Round
from ..cuda import round_kernels
from ..cuda.matrices import EpilogueArgument
from ..gemms.hopper.config import TILE_K, KernelConfig, Tiling
from ..gemms.hopper.launch import GemmLaunch, addressable, variant_of
from ..spec.scaled_rows import ScaledRows
from ..spec.work import Work
from .stepwise import keep_gathered
from .tables import Tables

_PREFETCHED_BYTES = 24 << 20  # what L2 can be trusted to keep


class _Fused:
    """Prepared for work that is laid out like its example."""

    def __init__(self, round: MappedRound, example: Work) -> None:
        self.round, self._copies = round, round.program.copies
        self._gemm: GemmLaunch | None = None
        given = self.multiplied(example)
        self.loadable = _loadable(given) if example.outputs else given
        self._repacks = self.loadable.a is not given.a or self.loadable.bs is not given.bs
        self.needs_only_addresses = (
            round.fix_layouts(example.sent(), example.results()) and not self._repacks
        )

    def multiplied(self, work: Work) -> Work:
        """With the operands that the kernel reads."""
        return work

    def install(self, gemm: GemmLaunch, tables: Tables) -> None:
        transport = self.round.transport
        gemm.arguments.tables = self.round.finish_arguments.tables = tables.upload()
        gemm.arguments.tiles = tables.cluster_tiles
        gemm.size_grid(transport.gpu, transport.sms)
        self.round.begin_arguments.words = tables.words
        del self.loadable

    def __call__(self, call: int, work: Work) -> None:
        round, multiplied = self.round, self.multiplied(work)
        # Everything that needs an SM or the host comes before the kernel that spins.
        if self._repacks:
            multiplied = _loadable(multiplied)
        round.begin(call, work.sent())
        if self._copies:
            round.send_copies(self._copies)
        if self._gemm is not None:
            self._gemm(multiplied.a, multiplied.bs, work.outputs, multiplied.epilogue)
        if work.gathered is not None:
            keep_gathered(round, work.gathered)
        round.finish(work.results())


def _loadable(work: Work) -> Work:
    a, bs = addressable(work.a, work.bs, work.epilogue.encoding)
    return work._replace(a=a, bs=bs)


class FusedGather(_Fused):
    """Copy engines or spare warps move the shards, and the kernel waits for each as it needs it."""

    def __init__(self, round: MappedRound, tiling: Tiling, example: Work) -> None:
        program = round.program
        assert program.staged is not None
        # Only the views of gathered memory are kept, not the example's own tensors.
        whole = example.with_gathered(round.layers(program.staged.buffer)[0])
        self._gathered = whole.bs[0] if example.gathers_b else whole.a
        self._scales: dict[str, Any] = {}
        if (encoding := whole.epilogue.encoding).a_scale is not None:
            name = "b_scales" if example.gathers_b else "a_scale"
            self._scales[name] = getattr(encoding, name)
        super().__init__(round, example)
        if outputs := example.outputs:
            a, bs, _, epilogue, *_ = self.loadable
            variant = variant_of("gather", a, bs, outputs[0].dtype, epilogue, len(outputs))
            config = KernelConfig(tiling, variant)
            panels = [b.shape[1] for b in (bs[:1] if variant.gated else bs)]
            tables, shard = Tables(round, config, round.transport.sms), example.sent()
            lead = shard.lead_bytes if isinstance(shard, ScaledRows) else 0
            tables.lay_gather(
                [a.shape[0]] if example.gathers_b else panels, example.gathers_b, lead
            )
            if program.pushed:
                tables.lay_pushes()
                self._copies = []
            self._gemm = GemmLaunch(config, a, bs, outputs, epilogue)
            self.install(self._gemm, tables)
            if not example.gathers_b:
                columns = min(round.transport.sms * tiling.tile_n, sum(b.shape[1] for b in bs))
                steps = _PREFETCHED_BYTES // (columns * tiling.splits * TILE_K * 2)
                self._gemm.arguments.prefetched_steps = steps

    def multiplied(self, work: Work) -> Work:
        a, bs = (work.a, [self._gathered]) if work.gathers_b else (self._gathered, work.bs)
        epilogue = work.epilogue
        if self._scales:
            epilogue = epilogue._replace(encoding=epilogue.encoding._replace(**self._scales))
        return Work(a, bs, work.outputs, epilogue)


class FusedReduction(_Fused):
    """The kernel stores its tiles into their owners' memory, and adds what arrives meanwhile."""

    def __init__(self, round: MappedRound, tiling: Tiling, example: Work) -> None:
        super().__init__(round, example)
        a, bs, *_ = self.loadable
        variant = variant_of("scatter", a, bs, round.dtype, example.epilogue.of_partials(), 1)
        config = KernelConfig(tiling, variant)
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
