"""The kernel cache, and `distgemm compile`."""

import errno
import hashlib
import itertools
import os
from unittest import mock

import pytest
import torch

import distgemm as dg
from distgemm.cuda import gating, jit, round_kernels
from distgemm.gemms.families import CpuLibrary
from distgemm.gemms.hopper import choice, tilings
from distgemm.gemms.hopper.config import Variant
from distgemm.gemms.hopper.launch import addressable, variant_of
from distgemm.gemms.hopper.local import shape_of
from distgemm.ops.reduce import AllReduce
from distgemm.runtime.runtime import check, forget_calls
from distgemm.spec.epilogue import IDENTITY, Epilogue
from distgemm.spec.frame import EagerFrame
from distgemm.spec.matrices import Matrices
from distgemm.spec.spec import Spec
from tests.commands import assert_refused, output_of
from tests.ranks import start_python

RECIPE = gating.recipe("swiglu", "bfloat16")  # the quickest to compile


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTGEMM_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


@pytest.fixture
def compiled(monkeypatch):
    """Stands in for the compiler, and lists what it was given."""
    recipes = []

    def compile_recipe(recipe):
        recipes.append(recipe)
        return b"a kernel", ""

    monkeypatch.setattr(jit, "compile_recipe", compile_recipe)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # which is slow for hundreds of entries
    return recipes


def make_read_only(cache, monkeypatch):
    def refuse(*arguments):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    cache.mkdir(exist_ok=True)
    cache.chmod(0o500)
    if os.access(cache, os.W_OK):  # root ignores permissions
        monkeypatch.setattr(os, "open", refuse)


LOAD = f"""
import hashlib
from distgemm.cuda.jit import Recipe, cached_cubin
print(hashlib.sha256(cached_cubin({RECIPE!r})).hexdigest())
"""


@pytest.mark.parametrize("truncated", [False, True], ids=["empty", "truncated"])
def test_eight_processes_load_one_valid_kernel(cache, truncated):
    cubin, _ = jit.compile_recipe(RECIPE)
    entry = jit.cache_path(RECIPE)
    if truncated:
        jit.cached_cubin(RECIPE)
        os.truncate(entry, len(cubin) // 2)
    processes = [start_python(["-W", "error::UserWarning", "-c", LOAD]) for _ in range(8)]
    expected = (f"{hashlib.sha256(cubin).hexdigest()}\n", "")
    assert [process.communicate() for process in processes] == [expected] * 8
    assert list(cache.iterdir()) == [entry]
    assert entry.read_bytes().endswith(cubin)


def test_a_read_only_cache_is_read_and_does_not_stop_a_call(cache, compiled, monkeypatch):
    jit.cached_cubin(RECIPE)
    make_read_only(cache, monkeypatch)
    other = gating.recipe("swiglu", "float16")
    assert jit.cached_cubin(RECIPE) == b"a kernel"
    with pytest.warns(UserWarning, match="cannot add to the kernel cache"):
        assert jit.cached_cubin(other) == b"a kernel"
    assert compiled == [RECIPE, other]
    assert_refused("compile", "Permission denied")


@pytest.mark.parametrize("mode", [0o770, 0o707], ids=oct)
def test_a_cache_that_others_can_write_is_not_used(cache, compiled, mode):
    jit.cached_cubin(RECIPE)
    cache.chmod(mode)
    with pytest.warns(UserWarning, match="others can write"):
        jit.cached_cubin(RECIPE)
    assert compiled == [RECIPE, RECIPE]
    assert_refused("compile", "others can write")
    assert len(list(cache.iterdir())) == 1


def test_compile_redoes_only_what_is_missing_or_damaged(cache, compiled):
    assert ", 0 already there" in output_of("compile")
    lost, damaged, *_ = compiled
    compiled.clear()
    jit.cache_path(lost).unlink()
    os.truncate(jit.cache_path(damaged), 10)
    assert ": 2 compiled" in output_of("compile")
    assert ": 0 compiled" in output_of("compile")
    assert compiled in ([lost, damaged], [damaged, lost])


def operands(m, n, k, layout):
    """As the operations hand them to the kernel. Meta tensors have strides, but no memory."""
    a, b = (
        torch.empty(shape[::-1], dtype=torch.bfloat16, device="meta").T
        if letter == "t"
        else torch.empty(shape, dtype=torch.bfloat16, device="meta")
        for letter, shape in zip(layout, [(m, k), (k, n)], strict=True)
    )
    return addressable(EagerFrame(a.device), Matrices(a, [b], [], IDENTITY))[:2]


def missing(configs):
    return {config for config in configs if not jit.cache_path(config.recipe()).exists()}


def test_after_compile_a_sweep_of_m_compiles_nothing(compiled):
    output_of("compile")
    chosen = set()
    for m, (n, k) in itertools.product(range(1, 4097), [(1280, 8192), (8192, 1024), (1001, 520)]):
        a, bs = operands(m, n, k, "nt")
        variant = variant_of("local", a, bs, a.dtype, IDENTITY, 1)
        chosen.add(choice.ranked(variant, shape_of(Matrices(a, bs, [a], IDENTITY)), 132)[0])
    assert len(chosen) > 5
    assert not missing(chosen)
    for role in ("gather", "scatter"):
        assert not missing(tilings.configs_for(variant._replace(role=role)))
    assert round_kernels.recipe("bfloat16") in compiled


BIASED_GELU = Epilogue(biases=(torch.empty(1),), activation="gelu")


@pytest.mark.parametrize(
    ("flags", "layout", "roles", "output", "epilogue", "outputs"),
    [
        ("--layout nn --layout tt", "tt", ["local", "scatter"], torch.bfloat16, IDENTITY, 1),
        ("--bias --activation gelu", "nt", ["local", "gather"], torch.bfloat16, BIASED_GELU, 1),
        ("--layout tn --accumulate", "tn", ["local"], torch.float32, Epilogue(c=torch.empty(1)), 1),
        ("--reduce-dtype fp32", "nt", ["local", "scatter"], torch.float32, IDENTITY, 1),
        ("--training", "nn", ["local", "gather", "scatter"], torch.bfloat16, IDENTITY, 1),
        ("--training", "tn", ["local"], torch.bfloat16, IDENTITY, 1),
        ("--training", "nt", ["gather"], torch.bfloat16, Epilogue(activation="swiglu"), 3),
    ],
)
def test_flags_cover_their_calls(compiled, flags, layout, roles, output, epilogue, outputs):
    output_of(f"compile {flags}")
    variants = {
        variant_of(role, *operands(m, 64, 128, layout), output, epilogue, outputs)
        for role in roles
        for m in (1, 2, 7, 64)
    }
    assert not missing(config for variant in variants for config in tilings.configs_for(variant))
    assert (RECIPE in compiled) == (flags == "--training")


def test_training_covers_the_gate_that_is_named(compiled):
    output_of("compile --training --activation geglu")
    kept = Variant(role="gather", activation="geglu", keeps_preactivations=True)
    assert not missing(tilings.configs_for(kept))
    assert gating.recipe("geglu", "bfloat16") in compiled


@pytest.mark.parametrize(
    ("flags", "dtype", "layout", "keywords"),
    [
        ("--activation gelu --amax", torch.bfloat16, "nt", {"activation": "gelu"}),
        ("--dtype fp16 --layout nn", torch.float16, "nn", {}),
        ("--out-dtype fp32", torch.bfloat16, "nt", {"out_dtype": torch.float32}),
    ],
)
def test_invariant_covers_any_depth_and_rank_count(compiled, flags, dtype, layout, keywords):
    output_of(f"compile --invariant {flags}")
    variants = set()

    def record(family, gpu, sms, frame, matrices):
        a, bs, outputs, epilogue, *_ = addressable(frame, matrices)
        variants.add(variant_of("local", a, bs, outputs[0].dtype, epilogue, 1))

    for depth in (512, 520):  # the second's leaves are padded
        a, b = torch.ones(3, depth, dtype=dtype), torch.ones(depth, 64, dtype=dtype)
        b = b.T.contiguous().T if layout == "nt" else b
        with mock.patch.object(CpuLibrary, "_bind", record):
            forget_calls()
            dg.gemm(a, b, invariant=True, **keywords)
            forget_calls()
    assert len(variants) == (1 if layout == "nt" else 2)
    spec = Spec("gemm_all_reduce", invariant=True, out_dtype=keywords.get("out_dtype"))
    for ranks in (2, 4, 8):
        call = check(AllReduce, spec, [a, b], (None, 0, ranks, 132, False, None))
        partial = call.resolve((call.message,) * ranks).task.variant
        for role, b_k_major in itertools.product(("local", "scatter"), (True, layout == "nt")):
            variants.add(partial._replace(role=role, b_k_major=b_k_major))
        assert round_kernels.recipe(partial.output) in compiled
    assert not missing(config for variant in variants for config in tilings.configs_for(variant))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--dtype fp32", "cuBLAS"),
        ("--layout row", "--layout"),
        ("--activation tanh", "--activation"),
        ("--out-dtype int8", "--out-dtype"),
        ("--reduce-dtype fp16", "--reduce-dtype"),
        ("--accumulate --out-dtype bf16", "--accumulate"),
        ("--accumulate --activation tanh", "--activation"),
        ("--invariant --dtype e4m3", "--invariant"),
        ("--invariant --sparse", "--invariant"),
        ("--invariant --reduce-dtype fp32", "--invariant"),
        ("--invariant --groups 2 --layout tn", "groups of K"),
    ],
)
def test_bad_flags(compiled, flags, cause):
    assert_refused(f"compile {flags}", cause)
    assert not compiled
