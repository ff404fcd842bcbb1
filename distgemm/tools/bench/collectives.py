"""The `sequential` baseline between real GPUs: an NCCL collective and cuBLAS."""

import torch
from nccl.bindings import nccl

from ...comm.communicator import Communicator
from ...gemms import library
from ...schedules.program import Problem
from ...spec.matrices import Matrices

_TYPES = {
    torch.bfloat16: nccl.DataType.Bfloat16,
    torch.float16: nccl.DataType.Float16,
    torch.float32: nccl.DataType.Float32,
}


def suits(problem: Problem) -> bool:
    """NCCL gathers and scatters equal blocks of rows."""
    return problem.collective == "all-reduce" or (
        problem.axis == 0 and len(set(problem.sizes)) == 1
    )


def run(communicator: Communicator, problem: Problem, matrices: Matrices) -> None:
    whole, (output,) = problem.whole, matrices.outputs
    kind, add = int(_TYPES[output.dtype]), int(nccl.RedOp.Sum)
    stream = torch.cuda.current_stream().cuda_stream
    shape = (whole.rows, whole.columns)
    if matrices.shard is not None:
        shard = matrices.shard.contiguous()
        gathered = shard.new_empty(shape) if matrices.gathered is None else matrices.gathered
        with communicator.calls() as handle:
            nccl.all_gather(
                shard.data_ptr(), gathered.data_ptr(), shard.numel(), kind, handle, stream
            )
        if problem.collective == "gather":
            library.multiply(*matrices.with_gathered(gathered)[:4])
            return
    matrix = output.new_empty(shape)
    library.multiply(matrices.a, matrices.bs, [matrix], matrices.epilogue.of_partials())
    collective = nccl.all_reduce if problem.collective == "all-reduce" else nccl.reduce_scatter
    with communicator.calls() as handle:
        collective(matrix.data_ptr(), output.data_ptr(), output.numel(), kind, add, handle, stream)
    if not matrices.epilogue.is_identity:
        matrices.epilogue.apply([output], [output])
