"""The Ampere GEMM: its configurations, the choice among them, and its launch."""
