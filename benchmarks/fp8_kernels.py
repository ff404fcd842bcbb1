"""Compiles the kernels that a training step is likely to need, on all cores at once.

A first step would compile them one after another. It still does so for any that are missed here.
"""

from typing import NamedTuple

import torch

import distgemm as dg
from distgemm.cuda import cast, gating
from distgemm.gemms.hopper.choice import Shape, ranked
from distgemm.gemms.hopper.config import Variant
from distgemm.gemms.hopper.precompile import compile_in_parallel

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"


class Linear(NamedTuple):
    """This rank's part of a layer."""

    depth: int
    widths: tuple[int, ...]
    is_column: bool
    is_gated: bool = False


def variants(weight_dtype):
    """For each precision: the forward pass, the input's gradient and the weight's."""
    wide = Variant(b_k_major=False)
    yield Variant(), wide, wide._replace(a_k_major=False)
    grads = Variant(E5M2, form="scaled", b_dtype=E4M3)
    yield Variant(E4M3, form="scaled"), grads, grads._replace(output=weight_dtype)
    blocks = Variant(E4M3, form="block-scaled")
    yield blocks, blocks, blocks._replace(output=weight_dtype, scales_columns=True)


def gemms(linears, tokens, weight_dtype):
    """Each with its shape, and its role among several ranks."""
    for forward, of_input, of_weight in variants(weight_dtype):
        gated = forward._replace(activation="swiglu", keeps_preactivations=True)
        for depth, widths, is_column, is_gated in linears:
            there, back = ("gather", "scatter") if is_column else ("scatter", "gather")
            shape = Shape(tokens, widths[:1] if is_gated else widths, depth)
            yield gated if is_gated else forward, shape, there
            yield of_input, Shape(tokens, (depth,), sum(widths)), back
            rows = widths[0] if forward.scaled else sum(widths)
            yield of_weight, Shape(rows, (depth,), tokens), "local"


def compile_ahead(group, linears, tokens, weight_dtype):
    if group.device.type == "cpu" or torch.cuda.get_device_capability() != (9, 0):
        return
    all_sms, recipes = torch.cuda.get_device_properties(group.device).multi_processor_count, []
    for variant, shape, role in gemms(linears, tokens, weight_dtype):
        roles = ["local"] if group.size == 1 else ["local", role]
        sms = all_sms if role == "local" else group.runtime.transport.sms
        recipes += [ranked(variant._replace(role=r), shape, sms)[0].recipe() for r in roles]
    formats = (E4M3, "tensor"), (E5M2, "tensor"), (E4M3, "1x128")
    for fp8, scaling in (*formats, (E4M3, "128x128")):
        recipes += [cast.recipe(source, fp8, scaling) for source in ("bfloat16", weight_dtype)]
    recipes += [cast.recipe(fp8, fp8, scaling) for fp8, scaling in formats if group.size > 1]
    recipes.append(gating.recipe("swiglu", "bfloat16"))
    list(compile_in_parallel([*dict.fromkeys(recipes)][group.rank :: group.size]))
    dg.all_reduce(torch.zeros(1, device=group.device), group)  # until every rank's are cached
