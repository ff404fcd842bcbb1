"""The Hopper GEMM: its configurations, the choice among them, and its launch."""
