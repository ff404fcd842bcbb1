"""`distgemm compile`."""

import dataclasses
from typing import Annotated

import typer

from ...cuda.jit import cache_directory
from ...gemms.hopper.config import Grouping, Variant, default_sent_type
from ...spec.activations import ACTIVATIONS
from ..bench.case import LAYOUTS, Case, check_choice, parse_dtype, scaling_for
from ..terminal import progress
from . import cases as flags
from .cases import parse_wider_dtype


def _in_layout(call: Variant, case: Case, layout: str, invariant: bool) -> Variant:
    grouping: Grouping | None = "rows" if case.groups else None
    if grouping and layout == "tn" and case.form == "dense":  # the weights' gradient
        if call.gated:
            raise ValueError("--groups with --layout tn does not go with a gated activation")
        if invariant:
            raise ValueError("--groups with --layout tn has groups of K, which are never invariant")
        grouping = "depth"
    else:
        dataclasses.replace(case, layout=layout)  # which refuses one that the form lacks
    a_k_major, b_k_major = LAYOUTS[layout]
    return call._replace(a_k_major=a_k_major, b_k_major=b_k_major, grouping=grouping)


def compile_kernels(
    dtype: Annotated[str, typer.Option(help="bf16, fp16, e4m3 (or fp8) or e5m2.")] = "bf16",
    scaling: flags.Scaling = None,
    sparse: flags.Sparse = False,
    groups: Annotated[
        int | None, typer.Option(min=1, help="For grouped_gemm; its kernels serve any count.")
    ] = None,
    layouts: Annotated[
        list[str] | None,
        typer.Option("--layout", help="nt (x @ W.T, the default), nn, tn or tt; may be repeated."),
    ] = None,
    bias: flags.Bias = False,
    activation: flags.Activation = None,
    out_dtype: Annotated[str | None, typer.Option(help="The result's, if not --dtype.")] = None,
    accumulate: Annotated[
        bool, typer.Option("--accumulate", help="Add a matrix c; it and the result are fp32.")
    ] = False,
    amax: Annotated[bool, typer.Option("--amax", help="For calls that pass amax.")] = False,
    reduce_dtype: flags.ReduceDtype = None,
    training: Annotated[
        bool, typer.Option("--training", help="Also what dg.nn's layers use, and their backward.")
    ] = False,
    invariant: Annotated[
        bool, typer.Option("--invariant", help="For invariant=True instead, on 1, 2, 4 or 8 ranks.")
    ] = False,
) -> None:
    """Fill the kernel cache for calls of one kind and any shape. Needs no GPU."""
    check_choice("--activation", activation, tuple(ACTIVATIONS))
    dtype = parse_dtype(dtype, fp8=True)
    if dtype == "float32":
        raise ValueError("--dtype fp32 runs on cuBLAS, so it has no GEMM kernels to compile")
    scaling = scaling_for(dtype, scaling)
    case = Case("gemm", 2, 2, 2, dtype=dtype, scaling=scaling, sparse=sparse, groups=groups or 0)
    usual = case.result_dtype
    output = parse_wider_dtype("--out-dtype", out_dtype or ("fp32" if accumulate else None), usual)
    sent_type = parse_wider_dtype("--reduce-dtype", reduce_dtype, usual)
    if reduce_dtype is None:
        sent_type = default_sent_type(usual, output)
    if accumulate and (output != "float32" or ACTIVATIONS[activation].gated):
        raise ValueError("--accumulate needs an fp32 result and no gated activation")
    if training and not case.is_plain:
        raise ValueError("--training does not go with FP8, --sparse or --groups")
    if groups and (bias or accumulate or reduce_dtype):
        raise ValueError("--groups does not go with --bias, --accumulate or --reduce-dtype")
    if invariant and (case.form != "dense" or reduce_dtype):
        raise ValueError("--invariant does not go with FP8, --sparse or --reduce-dtype")
    call = Variant(
        dtype,
        output,
        activation=activation,
        has_bias=bias,
        c_type="float32" if accumulate else None,
        form=case.form,
        b_dtype=None if case.weight_dtype == dtype else case.weight_dtype,
        reports_amax=amax,
    )
    calls = [_in_layout(call, case, layout, invariant) for layout in layouts or ["nt"]]

    from ...gemms.hopper import precompile

    variants = (precompile.variants_for_calls(c, sent_type, invariant=invariant) for c in calls)
    recipes = precompile.recipes_for({each for launched in variants for each in launched})
    if training:
        gate = activation if activation and call.gated else "swiglu"
        recipes += precompile.recipes_for_training(dtype, gate, bias=bias, invariant=invariant)
        recipes = list(dict.fromkeys(recipes))
    added = sum(progress(precompile.fill_cache(recipes), "Compiling", len(recipes)))
    typer.echo(
        f"{len(recipes)} kernels are in {cache_directory() / 'kernels'}: "
        f"{added} compiled, {len(recipes) - added} already there"
    )
