"""Every operation that a `Spec` can name."""

from .collectives import AllGather
from .gather import AllGatherGemm
from .local import Gemm, GroupedGemm
from .operands import Operands
from .reduce import AllReduce, ReduceScatter

LOCAL: dict[str, type[Operands]] = {"gemm": Gemm, "grouped_gemm": GroupedGemm}
OPERATIONS: dict[str, type[Operands]] = LOCAL | {
    "all_gather_gemm": AllGatherGemm,
    "gemm_reduce_scatter": ReduceScatter,
    "gemm_all_reduce": AllReduce,
    "scatter_and_regather": ReduceScatter,
    "all_gather": AllGather,
    "reduce_scatter": ReduceScatter,
    "all_reduce": AllReduce,
}
