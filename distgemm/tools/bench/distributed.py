"""The contenders for a distributed operation: ours, the two baselines, and the floor's parts."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from ... import functional
from ...comm.link_check import only_gather
from ...comm.transport import Round
from ...gemms import library
from ...gemms.families import FAMILIES
from ...ops.local import Gemm
from ...ops.scales import encode_scales
from ...runtime.group import Group
from ...runtime.runtime import run_locally
from ...runtime.stepwise import Steps
from ...schedules import build_programs
from ...schedules.program import Chunking, Problem, split
from ...spec.encoding import PLAIN, blocks_in
from ...spec.epilogue import Epilogue
from ...spec.frame import EagerFrame
from ...spec.matrices import Matrices
from ...spec.spec import describe
from . import rivals
from .case import ORDINARY, Case
from .data import Data, PerTensorData
from .local import keywords_of
from .rotation import rotated, rotating
from .timing import Contender

if TYPE_CHECKING:
    from ...comm.communicator import Communicator

BASELINES = ("sequential", "chunked")
_CHUNKED = {"gather": "rotate", "scatter": "direct", "all-reduce": "two-shot"}


class Baselines:
    """With a `communicator`, `sequential` uses NCCL's collectives wherever they fit."""

    def __init__(
        self, group: Group, dtype: torch.dtype, communicator: "Communicator | None"
    ) -> None:
        self._runtime, self._dtype, self._communicator = group.runtime, dtype, communicator
        self._rounds: list[Round] = []

    def _open(self, problem: Problem, schedule: str) -> Round:
        programs, transport = build_programs(problem, schedule, Chunking()), self._runtime.transport
        transport.reserve(max(program.elements for program in programs) * self._dtype.itemsize)
        program = programs[transport.rank]
        if program.overlaps:  # chunks from two streams cannot be flagged together
            program = dataclasses.replace(program, flag_steps=None)
        round = transport.open(program, self._dtype)
        if hasattr(round, "bare"):  # a rig's
            round.bare = True
        self._rounds.append(round)
        return round

    @contextlib.contextmanager
    def among(self, peers: Data) -> Iterator[None]:
        """On a rig, the rounds that the block opens receive what those peers send."""
        transport: Any = self._runtime.transport
        with contextlib.ExitStack() as stack:
            if hasattr(transport, "peers"):
                stack.callback(setattr, transport, "peers", transport.peers)
                transport.peers = peers
            yield

    def _in_step(self) -> EagerFrame:
        """A round must follow an agreement."""
        self._runtime.agreement.exchange(b"")
        return EagerFrame(self._runtime.transport.device)

    def runner_of(self, name: str, problem: Problem) -> Callable[[Matrices], None]:
        if name == "sequential" and self._communicator is not None:
            from . import collectives

            if collectives.suits(problem):
                return functools.partial(collectives.run, self._communicator, problem)
        kind = Steps
        if self._runtime.transport.gpu is not None:
            from .baselines import TwoStreams, WithTorchSums

            kind = WithTorchSums if name == "sequential" else TwoStreams
        schedule = name if name == "sequential" else _CHUNKED[problem.collective]
        round = self._open(problem, schedule)
        multiply = functools.partial(FAMILIES["portable"].bind, None, 0)
        return lambda matrices: kind(self._in_step(), round, multiply, matrices).bind()

    def transfer(self, problem: Problem, times: int) -> Contender:
        """The fewest bytes by plain copies: each block to each peer."""
        whole = problem.whole
        if problem.collective != "gather":
            problem = Problem("gather", split(whole.rows, problem.ranks), whole.columns)
        round = self._open(problem, "sequential")

        def transfer(index: int) -> None:
            for _ in range(times):
                frame = self._in_step()
                if hasattr(round, "only_transfer"):  # a rig's
                    round.only_transfer()
                else:
                    only_gather(frame, round, None)

        return transfer

    def release(self) -> None:
        self._runtime.forget()
        for round in self._rounds:
            round.release()


class _KnownScales(Matrices):
    """A baseline's FP8 gather. Its `shard` is packed already, and it has all ranks' scales.

    cuBLAS cannot read scales that lie among the rows. The rows are still laid out as ours are,
    because on the paced rig all contenders read one copy of the peers' shards.
    """

    def sent(self) -> torch.Tensor | None:
        return self.shard

    def with_gathered(self, rows: torch.Tensor) -> Matrices:
        depth = self.a.shape[1]
        lead = 2 * rows.shape[1] - 16 * blocks_in(depth, 16)
        return self._replace(a=rows.view(self.a.dtype)[:, lead : lead + depth])


class Operation(Data):
    def __init__(self, case: Case, group: Group, baselines: Baselines) -> None:
        mirrored = getattr(group.runtime.transport, "mirrors", False)
        super().__init__(case, group.device, group.rank, mirrored=mirrored)
        self._group, self._baselines = group, baselines

    @functools.cached_property
    def of_baselines(self) -> Data:
        """What they multiply, and so what checks their results."""
        blocked = self.case.scaling == "block"
        return PerTensorData(self.case, self.device, self.rank) if blocked else self

    def contenders(self) -> dict[str, Contender]:
        case, runtime, operands = self.case, self._group.runtime, rotated(*self.arguments)
        output = self.a.new_empty((self.a.shape[0], self.b.shape[1]), dtype=self.dtype)
        alone = [
            describe("gemm", a, b, {"a_scale": a_scale, "b_scale": b_scale, "out": output}, {})
            for a, b, a_scale, b_scale in operands
        ]

        def by(backend: str) -> Contender:
            run = functools.partial(run_locally, Gemm, backend=backend, sms=runtime.transport.sms)
            return rotating(run, [*alone])

        ordinary = functools.partial(self.ours, ordinary=True)
        found = {
            "distgemm": rotating(self.ours, operands),
            **({ORDINARY: rotating(ordinary, operands)} if case.invariant else {}),
            **self._baseline_contenders(operands),
            "our gemm": by(runtime.backend_for(case.dtype)),
        }
        if self._mirrored and case.collective == "scatter" and not case.columns:
            multiply, blocks = found["our gemm"], output.view(case.ranks, -1, output.shape[1])
            found["gemm and sum"] = lambda index: (multiply(index), blocks.sum(0))
        first, *others = (
            {"torch": by("portable")} if case.is_plain else rivals.contenders(self)
        ).items()
        found["library gemm"] = first[1]
        found |= {f"library gemm, {name}": contender for name, contender in others}
        if case.sparse:
            self.notes.append("the baselines multiply the dense weight")
        elif case.scaling and not library._cublas_takes_fp8(self.a, self.b, output):
            self.notes.append("the baselines widen FP8 to multiply it")
        elif case.scaling == "block":
            self.notes.append(rivals.PER_TENSOR_NOTE)
        if self.device.type == "cuda":
            from . import symmetric

            found |= (
                symmetric.contenders(self, self._group) if symmetric.suit(case, self._group) else {}
            )
        return found | {"transfer": self._transfer()}

    def _transfer(self) -> Contender:
        case, problem = self.case, self.problem
        if case.collective == "gather" and case.scaling:  # the values alone, two to a word
            problem = Problem("gather", problem.sizes, -(-case.k // 2))
        return self._baselines.transfer(problem, 2 if case.collective == "all-reduce" else 1)

    def ours(
        self,
        a: torch.Tensor,
        b: Any,
        a_scale: torch.Tensor | None,
        b_scale: torch.Tensor | None,
        ordinary: bool = False,
    ) -> torch.Tensor:
        case, keywords, shard = self.case, keywords_of(self), self._group.shard
        keywords["invariant"] = case.invariant and not ordinary
        if case.columns:
            keywords |= {"gather": "b"} if case.collective == "gather" else {"dim": -1}
        if case.collective == "gather":
            a, b = (a, shard(b, 1)) if case.columns else (shard(a), b)
            if a_scale is not None and case.scaling != "tensor":
                a_scale = shard(a_scale)
        elif not case.invariant:  # as the baselines do; by default fp16 would travel as fp32
            keywords["reduce_dtype"] = self.dtype
        if case.scaling:
            keywords |= {"a_scale": a_scale, "b_scale": b_scale}
        operation: Callable[..., torch.Tensor] = getattr(functional, case.op)
        return operation(a, b, self._group, schedule=case.schedule, **keywords)

    def _baseline_contenders(self, ours: list[tuple[Any, ...]]) -> dict[str, Contender]:
        case, data, gathers = self.case, self.of_baselines, self.case.collective == "gather"
        operands = rotated(*data.factors) if case.sparse or data is not self else ours
        epilogue = Epilogue(case.alpha, case.beta, self.c)
        calls = [_matrices_of(each, epilogue) for each in operands]
        if gathers:
            calls = [self._gathering(matrices) for matrices in calls]
        box = self.problem.result(self.rank)
        shape = (self.a.shape[0], self.b.shape[1]) if gathers else (box.rows, box.columns)

        def call(run: Callable[[Matrices], None], matrices: Matrices) -> torch.Tensor:
            output = matrices.a.new_empty(shape, dtype=self.dtype)
            run(matrices._replace(outputs=[output]))
            return output

        # A gather's peers send the same values to every contender.
        with self._baselines.among(self if gathers else data):
            runs = {name: self._baselines.runner_of(name, self.problem) for name in BASELINES}
        return {
            name: rotating(call, [(run, matrices) for matrices in calls])
            for name, run in runs.items()
        }

    def _gathering(self, matrices: Matrices) -> Matrices:
        shard = self._group.shard
        if self.case.columns:
            b = shard(matrices.bs[0], 1)
            return matrices._replace(bs=[b], shard=b.mT, gathers_b=True)
        matrices = matrices._replace(a=shard(matrices.a), shard=shard(matrices.a))
        if self.case.scaling is None:
            return matrices
        return _KnownScales(*matrices._replace(shard=shard(self.gathered).clone()))


def _matrices_of(arguments: tuple[Any, ...], epilogue: Epilogue) -> Matrices:
    (a, b, a_scale, b_scale), encoding = arguments, PLAIN
    if a_scale is not None:
        encoding = encode_scales(EagerFrame(a.device), a, [b], a_scale, [("b_scale", b_scale)])
    return Matrices(a, [b], [], epilogue._replace(encoding=encoding))
