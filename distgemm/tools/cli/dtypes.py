"""The flags that widen a dtype, shared by `compile` and `explain`."""

import contextlib
from typing import Annotated

import typer

from ..bench.case import parse_dtype

ReduceDtype = Annotated[str | None, typer.Option(help="fp32 sends partial sums unrounded.")]


def parse_wider_dtype(flag: str, text: str | None, dtype: str) -> str:
    """The usual result's dtype, which is the default, or float32."""
    with contextlib.suppress(ValueError):
        if (name := parse_dtype(text or dtype)) in (dtype, "float32"):
            return name
    raise ValueError(f"{flag} must be fp32 or the same as --dtype (bf16 for FP8), not {text!r}")
