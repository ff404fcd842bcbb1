"""Lists the kernels that calls of some kind can need, and compiles them ahead. Needs no GPU."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from ...cuda import gating, jit, quantize, round_kernels
from ...cuda.jit import Recipe
from ...errors import DistGemmError
from .choice import LARGEST_SENT_TILING, configs_for
from .config import KernelConfig, Variant, default_sent_type

# What `init` runs to measure the link, whatever the calls' dtype.
_LINK_PROBE = KernelConfig(LARGEST_SENT_TILING, Variant(role="scatter"))


def variants_for_calls(local: Variant, sent_type: str) -> set[Variant]:
    """What the four operations launch for calls like that local one, with any number of rows."""
    if local.grouping:  # no distributed operation has groups
        return {local}
    # A reduction's epilogue follows the sum, so its products have none.
    partial = Variant(local.dtype, sent_type, "local", local.a_k_major, local.b_k_major)
    partial = partial._replace(form=local.form, b_dtype=local.b_dtype)
    as_given = {local, partial, partial._replace(role="scatter")}
    # A single row is contiguous along K in either layout, and so is a gathered `a`.
    along_k = {variant._replace(a_k_major=True) for variant in as_given}
    return as_given | along_k | {local._replace(role="gather", a_k_major=True)}


def recipes_for_training(dtype: str, *, bias: bool) -> list[Recipe]:
    """What `distgemm.nn`'s layers launch, forward and backward."""
    plain = Variant(dtype, dtype)
    gated = plain._replace(activation="swiglu")
    forward = [plain, gated, gated._replace(keeps_preactivations=True)]
    forward += [call._replace(has_bias=True) for call in forward if bias]
    of_inputs = plain._replace(b_k_major=False)
    of_weights = of_inputs._replace(a_k_major=False)  # only local: a gathered `a` lies along K
    sent = default_sent_type(dtype, dtype)
    of_calls = (variants_for_calls(call, sent) for call in (*forward, of_inputs))
    return [*recipes_for({of_weights}.union(*of_calls)), gating.recipe("swiglu", dtype)]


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
