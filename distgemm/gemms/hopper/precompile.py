"""Lists the kernels that calls of some kind can need, and compiles them ahead. Needs no GPU."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from ...cuda import gating, jit, quantize, round_kernels
from ...cuda.jit import Recipe
from ...errors import DistGemmError
from ...spec.leaves import LEAVES
from .config import KernelConfig, Variant, default_sent_type
from .tilings import LARGEST_SENT_TILING, configs_for

# What `init` runs to measure the link, whatever the calls' dtype.
_LINK_PROBE = KernelConfig(LARGEST_SENT_TILING, Variant(role="scatter"))


def variants_for_calls(local: Variant, sent_type: str, *, invariant: bool) -> set[Variant]:
    """What the four operations launch for calls like that local one, with any number of rows."""
    # A reduction's epilogue follows the sum, so its products have none.
    partial = Variant(local.dtype, sent_type, "local", local.a_k_major, local.b_k_major)
    partials = {partial._replace(form=local.form, b_dtype=local.b_dtype)}
    if invariant:
        local, partials = _with_leaves(local, partial)
    as_given = {local}
    if not local.grouping:  # no distributed operation has groups
        as_given |= partials | {each._replace(role="scatter") for each in partials}
        as_given.add(local._replace(role="gather", a_k_major=True))
    # A single row is contiguous along K in either layout, and so is a gathered `a`.
    along_k = {each._replace(a_k_major=True) for each in as_given if not each.grouping}
    if invariant:  # leaves that are not whole blocks of K are padded, in copies along K
        padded = (each for each in as_given if each.role != "gather")
        along_k |= {each._replace(a_k_major=True, b_k_major=True) for each in padded}
    return as_given | along_k


def _with_leaves(local: Variant, partial: Variant) -> tuple[Variant, set[Variant]]:
    """Their invariant forms, with a partial product for each of 2, 4 and 8 ranks."""
    if local.activation and not local.gated:  # it follows the kernel, and the amax follows it
        local = local._replace(activation=None, reports_amax=False)
    rounds = partial.output == "bfloat16"
    subtrees = (partial._replace(output="float32", leaves=LEAVES // ranks) for ranks in (2, 4))
    partials = {*subtrees, partial._replace(leaves=1)}
    return (
        local._replace(leaves=LEAVES, rounds_leaves=rounds),
        {each._replace(rounds_leaves=rounds) for each in partials},
    )


def recipes_for_training(dtype: str, gate: str, *, bias: bool, invariant: bool) -> list[Recipe]:
    """What `distgemm.nn`'s layers launch, forward and backward. `gate` is a gated activation."""
    plain = Variant(dtype, dtype)
    gated = plain._replace(activation=gate)
    forward = [plain, gated, gated._replace(keeps_preactivations=True)]
    forward += [call._replace(has_bias=True) for call in forward if bias]
    of_inputs = plain._replace(b_k_major=False)
    # These are never invariant. Where they gather `a`, it lies along K.
    of_weights = {of_inputs._replace(a_k_major=False), of_inputs, of_inputs._replace(role="gather")}
    sent = default_sent_type(dtype, dtype)
    calls = (variants_for_calls(call, sent, invariant=invariant) for call in (*forward, of_inputs))
    return [*recipes_for(of_weights.union(*calls)), gating.recipe(gate, dtype)]


def recipes_for(variants: Iterable[Variant]) -> list[Recipe]:
    """Every tiling of each variant, and the kernels that a group runs around them."""
    recipes = [round_kernels.recipe(_LINK_PROBE.variant.output), _LINK_PROBE.recipe()]
    for variant in variants:
        recipes += [config.recipe() for config in configs_for(variant)]
        if variant.scaled:
            blocked = variant.form == "block-scaled"
            recipes.append(quantize.recipe("bfloat16", variant.dtype, blocked))
        if variant.role != "local":
            gathered = "bfloat16" if variant.scaled else variant.dtype  # FP8 travels in pairs
            sent_type = gathered if variant.role == "gather" else variant.output
            recipes.append(round_kernels.recipe(sent_type))
            exchanges = round_kernels.exchanges(sent_type, gathers=variant.role == "gather")
            recipes += [exchange.recipe() for exchange in sorted(exchanges)]
    return list(dict.fromkeys(recipes))


def _entry_identity(recipe: Recipe) -> int | None:
    """Changes when the entry is written, because a new file then takes its place."""
    try:
        return jit.cache_path(recipe).stat().st_ino
    except OSError:
        return None


def _compile_unless_cached(recipe: Recipe) -> bool:
    before = _entry_identity(recipe)
    jit.cached_cubin(recipe)
    return _entry_identity(recipe) != before


def compile_in_parallel(recipes: Sequence[Recipe]) -> Iterator[bool]:
    """Yields, for each recipe, whether it was added to the cache."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        yield from pool.map(_compile_unless_cached, recipes)


def fill_cache(recipes: Sequence[Recipe]) -> Iterator[bool]:
    """The same, but a cache that cannot keep them, which a call only warns of, is an error."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module=jit.__name__)
        try:
            yield from compile_in_parallel(recipes)
        except UserWarning as warning:
            raise DistGemmError(f"cannot fill {jit.cache_directory()}: {warning}") from None
