"""Compiles the kernels with NVRTC, which needs no GPU, and reads what ptxas says of them."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda.bindings import nvrtc

from distgemm.cuda import cast, gating, quantize, round_kernels, routes, sort
from distgemm.cuda.arguments import TYPES
from distgemm.cuda.jit import compile_recipe
from distgemm.gemms.ampere import config as ampere
from distgemm.gemms.hopper.config import Variant
from distgemm.gemms.hopper.tilings import CLOSE_FITS, TILINGS, configs_for
from distgemm.schedules.inbox import MODES
from distgemm.spec.activations import GATED

# Each role, each form, and the epilogues and layouts that need most registers, with every tiling.
VARIANTS = [
    Variant(),
    Variant(role="gather"),
    Variant(role="scatter"),
    Variant("float8_e4m3fn", form="scaled", b_dtype="float8_e5m2"),
    Variant("float8_e4m3fn", role="gather", form="block-scaled"),
    Variant(role="gather", form="sparse", has_bias=True, reports_amax=True),
    Variant(role="scatter", dtype="float16", output="float32", b_k_major=False),
    Variant(role="gather", activation="swiglu", keeps_preactivations=True, has_bias=True),
    Variant(role="gather", dtype="float16", output="float16", activation="gelu", has_bias=True),
    Variant(output="float32", c_type="float32", a_k_major=False, b_k_major=False),
    Variant(activation="silu", has_bias=True, c_type="bfloat16", b_k_major=False),
    Variant(role="gather", activation="swiglu", has_bias=True, leaves=8, rounds_leaves=True),
]
ROUTED = {"grouping": "rows", "indexed": "a", "weighs_rows": True}
# The rest of what the forms and groups add, with their largest tile.
SAMPLED = [
    Variant("float8_e4m3fn", "float32", "scatter", form="scaled"),
    Variant("float8_e4m3fn", role="scatter", form="block-scaled"),
    Variant("float8_e4m3fn", form="block-scaled", grouping="rows", activation="swiglu"),
    Variant("float8_e4m3fn", form="block-scaled", scales_columns=True),
    Variant("float8_e4m3fn", "float8_e4m3fn", "gather", form="block-scaled", activation="swiglu"),
    Variant(output="float8_e5m2", has_bias=True),
    Variant("float8_e4m3fn", "float8_e4m3fn", form="block-scaled", grouping="rows"),
    Variant(grouping="rows", activation="swiglu", keeps_preactivations=True),
    Variant(a_k_major=False, b_k_major=False, grouping="depth"),
    Variant(activation="swiglu", **ROUTED),
    Variant(*["float8_e4m3fn"] * 2, form="block-scaled", activation="swiglu", **ROUTED),
    *(Variant(a_k_major=False, b_k_major=False, grouping="depth", indexed=x) for x in "ab"),
    Variant("float16", "float32", "scatter", form="sparse"),
    Variant(form="sparse", activation="swiglu"),
    Variant(form="sparse", c_type="bfloat16"),
    Variant("float16", "float16", c_type="float16", leaves=8),
    Variant(grouping="rows", leaves=8, rounds_leaves=True),
    *(Variant(output="float32", role="scatter", leaves=n, rounds_leaves=True) for n in (2, 4)),
    *(Variant(activation=name) for name in ("relu2", "gelu_tanh", "geglu", "geglu_tanh")),
]


def complaints(recipe):
    """C75xx means serialised wgmma, or a register limit that was ignored."""
    cubin, log = compile_recipe(recipe)
    assert cubin
    spills = re.findall(r"(\d+) bytes spill", log)
    assert spills, f"ptxas no longer reports spills:\n{log}"
    return [
        line
        for line in log.splitlines()
        if re.search(r"C75\d\d|[1-9]\d* bytes spill|warning", line)
    ]


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: "-".join(map(str, variant)))
def test_gemm_compiles_cleanly(variant):
    configs = configs_for(variant)
    assert len(configs) >= 8
    with ThreadPoolExecutor() as pool:
        found = pool.map(complaints, (config.recipe() for config in configs))
        assert not {
            str(config.tiling): lines for config, lines in zip(configs, found, strict=True) if lines
        }


def test_other_variants_compile_cleanly():
    assert [complaints(configs_for(variant)[0].recipe()) for variant in SAMPLED] == [[]] * len(
        SAMPLED
    )


@pytest.fixture
def ptx_of(monkeypatch):
    monkeypatch.setattr(nvrtc, "nvrtcGetCUBINSize", nvrtc.nvrtcGetPTXSize)
    monkeypatch.setattr(nvrtc, "nvrtcGetCUBIN", nvrtc.nvrtcGetPTX)
    return lambda config: compile_recipe(config.recipe())[0]


def test_the_thread_that_stored_to_a_peer_fences_at_system_scope(ptx_of):
    ptx = ptx_of(configs_for(Variant(role="scatter"))[0])
    scopes = re.findall(rb"bulk\.wait_group 0;.*?fence\.acq_rel\.(\w+)", ptx, re.DOTALL)
    assert set(scopes) == {b"sys"}


def test_split_k_releases_its_loads_to_the_cluster_before_it_asks_for_more(ptx_of):
    ptx = ptx_of(next(config for config in configs_for(Variant()) if config.tiling.splits > 1))
    events = re.findall(rb"ld\.shared|fence\.release\S+cluster|arrive\.shared::cluster", ptx)
    assert events[events.index(b"arrive.shared::cluster") - 1].startswith(b"fence")


@pytest.mark.parametrize(
    ("capability", "variant"),
    [
        ((8, 0), Variant(role="gather")),
        ((8, 6), Variant("float16", "float32", "scatter", a_k_major=False, b_k_major=False)),
        ((8, 9), Variant(output="float32", a_k_major=False)),
        ((12, 0), Variant(role="gather", activation="swiglu", b_k_major=False)),
    ],
    ids=str,
)
def test_the_ampere_kernel_compiles_cleanly(capability, variant):
    limit = ampere.shared_limit(capability)
    assert limit == 1024 * (163 if capability == (8, 0) else 99)
    for tiling in ampere.TILINGS:
        config = ampere.AmpereConfig(tiling, variant)
        assert config.shared_bytes(limit) <= limit
        assert not complaints(config.recipe(capability, limit)), tiling


def test_every_tiling_is_compiled():
    assert tuple(config.tiling for config in configs_for(Variant())) == TILINGS + CLOSE_FITS


@pytest.mark.parametrize(
    ("sent_type", "capability"), list(zip(TYPES, [(7, 5), (9, 0), (10, 0)], strict=True))
)
def test_small_kernels_compile_for_any_gpu(sent_type, capability):
    assert not complaints(round_kernels.recipe(sent_type, capability))
    for activation in GATED:
        assert not complaints(gating.recipe(activation, sent_type, capability))


@pytest.mark.parametrize(("dtype", "activation"), list(zip(TYPES, GATED, strict=True)))
def test_the_routing_kernels_compile(dtype, activation):
    for capability in (7, 5), (9, 0):
        assert not complaints(routes.recipe(dtype, activation, capability))
        assert not complaints(sort.recipe(capability))


def test_the_quantizing_kernel_compiles():
    assert not complaints(quantize.recipe("bfloat16", "float8_e4m3fn", False))
    assert not complaints(quantize.recipe("float16", "float8_e5m2", True, (8, 9)))


def test_the_casting_kernels_compile():
    assert not complaints(cast.recipe("bfloat16", "float8_e4m3fn", "1x128"))
    assert not complaints(cast.recipe("float32", "float8_e4m3fn", "128x128"))
    assert not complaints(cast.recipe("float8_e5m2", "float8_e5m2", "tensor", (8, 9)))


@pytest.mark.parametrize("mode", MODES)
def test_the_low_latency_kernel_compiles(mode):
    builds = round_kernels.exchanges("bfloat16", gathers=mode == "gather")
    recipes = [build.recipe() for build in builds if build.mode == mode]
    for sent_type, capability in zip(TYPES, [(7, 5), (8, 0), (10, 0)], strict=True):
        if mode in ("gather", "two-shot"):
            build = round_kernels.Exchange.of(sent_type, mode, 8, norms=True, plain=False)
            recipes.append(build.recipe(capability))
    assert recipes
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(complaints, recipes)) == [[]] * len(recipes)


def test_the_norm_with_an_fp8_result_compiles():
    for sent_type, plain, capability in ("bfloat16", True, (9, 0)), ("float32", False, (8, 9)):
        exchange = round_kernels.Exchange(sent_type, "one-shot", 8, True, plain, "float8_e4m3fn")
        assert not complaints(exchange.recipe(capability)), exchange
