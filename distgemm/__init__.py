"""Tensor-parallel matrix multiplication that overlaps communication with computation."""

import importlib
from typing import TYPE_CHECKING, Any

from . import launch as launch  # ends an MPI job when one rank raises, even before `init`
from .cuda.sm_limit import limit_sms
from .errors import DistGemmError, MismatchError, PeerTimeout

if TYPE_CHECKING:
    from . import nn
    from .functional import (
        all_gather_gemm,
        all_reduce,
        gemm,
        gemm_all_reduce,
        gemm_reduce_scatter,
        grouped_gemm,
    )
    from .gemms.quantization import quantize
    from .nn.async_tp import replace_async_tp
    from .runtime.group import Group, init
    from .spec.quantized import Quantized
    from .spec.sparse import SparseWeight, sparsify

__all__ = [
    "DistGemmError",
    "Group",
    "MismatchError",
    "PeerTimeout",
    "Quantized",
    "SparseWeight",
    "all_gather_gemm",
    "all_reduce",
    "gemm",
    "gemm_all_reduce",
    "gemm_reduce_scatter",
    "grouped_gemm",
    "init",
    "limit_sms",
    "nn",
    "quantize",
    "replace_async_tp",
    "sparsify",
]

_MODULES = {
    "Group": "runtime.group",
    "init": "runtime.group",
    "quantize": "gemms.quantization",
    "Quantized": "spec.quantized",
    "replace_async_tp": "nn.async_tp",
    "SparseWeight": "spec.sparse",
    "sparsify": "spec.sparse",
}


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `distgemm run` and `--help` should not pay.
    if name not in __all__:
        raise AttributeError(f"module 'distgemm' has no attribute {name!r}")
    if name == "nn":
        return importlib.import_module(".nn", __name__)
    module = importlib.import_module(f".{_MODULES.get(name, 'functional')}", __name__)
    globals()[name] = getattr(module, name)
    return globals()[name]
