"""The families of local GEMM kernels, and the kernels that prepare their operands."""
