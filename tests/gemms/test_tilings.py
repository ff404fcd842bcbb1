"""Every tiling of the Hopper kernel, which the analytic choice would not reach on small shapes."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from distgemm.gemms import exact
from distgemm.ops.scales import encode_scales
from distgemm.spec.encoding import Encoding
from distgemm.spec.epilogue import Epilogue
from distgemm.spec.frame import EagerFrame
from distgemm.spec.leaves import Leaves
from distgemm.spec.matrices import Matrices
from tests.encoded import encode
from tests.exact import Numbers
from tests.ops.test_fp8 import in_lines
from tests.ops.test_gemm import assert_rounded, transposed

pytestmark = pytest.mark.gpu

M, N, K = 1000, 1496, 592
ENDS = [0, 130, 130, 131, 400, 912]


@pytest.fixture
def numbers():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return Numbers(torch.device("cuda"))


def each_tiling(a, bs, epilogue, shape, dtype=torch.bfloat16, sms=12, runs=1):
    """Yields it with each run's result. With few SMs, each takes several tiles."""
    from distgemm.cuda.driver import get_device
    from distgemm.gemms.hopper import launch, local, precompile, tilings

    configs = tilings.configs_for(launch.variant_of("local", a, bs, dtype, epilogue, 1))
    list(precompile.compile_in_parallel([config.recipe() for config in configs]))
    assert configs
    for config in configs:
        outputs = [a.new_full(shape, torch.nan, dtype=dtype)]
        if epilogue.amax is not None:
            epilogue.amax.zero_()
        run = local.prepare(get_device(0), sms, Matrices(a, bs, outputs, epilogue), config)
        for _ in range(runs):
            run()
            yield config.tiling, outputs[0]


def check_tilings(a, bs, epilogue, expected, dtype=torch.bfloat16):
    wrong = {}
    for tiling, result in each_tiling(a, bs, epilogue, expected.shape, dtype):
        try:
            assert_rounded(result, expected)
            assert epilogue.amax is None or epilogue.amax == result.abs().max()
        except AssertionError as error:
            wrong[str(tiling)] = " ".join(str(error).split())[:160]
    assert not wrong, "\n".join(f"{tiling}: {error}" for tiling, error in wrong.items())


def operands_of(numbers, form, count=1, depth=K, batches=(), size=(M, N)):
    """`a`, the `b`, their encoding and their products."""
    m, n = size
    if form == "dense":
        a, bs = numbers(m, depth), [numbers(*batches, n, depth).mT for _ in range(count)]
        return a, bs, Encoding(), [a.float() @ b.float() for b in bs]
    a = encode(numbers, form, m, depth)
    bs = [encode(numbers, form, n, depth, is_weight=True, batches=batches) for _ in range(count)]
    values, products = [b.values for b in bs], [a.dense @ b.dense for b in bs]
    if form == "sparse":
        encoding = Encoding(compressed=tuple(weight.blocks for weight in values))
        values = [weight.blocks.as_strided(weight.shape, (0, 0)) for weight in values]
    else:
        named = [("b_scale", b.scale) for b in bs]
        scale = transposed(a.scale)  # as `quantize` lays them out
        encoding = encode_scales(EagerFrame(numbers.device), a.values, values, scale, named)
    return a.values, values, encoding, products


FORMS = pytest.mark.parametrize("form", ["dense", "row", "block", "sparse"])


@FORMS
def test_plain(numbers, form):
    for depth in (K, 16, 256):  # the short ones leave several tiles in the stages
        a, bs, encoding, (expected,) = operands_of(numbers, form, depth=depth)
        if encoding.blocked == (form == "block"):
            check_tilings(a, bs, Epilogue(encoding=encoding), expected)


@FORMS
def test_many_short_tiles(numbers, form):
    """Each buffer is then refilled the moment it is released. A race may spoil one call in ten."""
    a, bs, encoding, (expected,) = operands_of(numbers, form, depth=256, size=(12288, 8192))
    epilogue, expected, counts = Epilogue(encoding=encoding), expected.bfloat16(), Counter()
    for tiling, result in each_tiling(a, bs, epilogue, expected.shape, sms=132, runs=40):
        counts[str(tiling)] += (result != expected).any()
    assert not {tiling: int(count) for tiling, count in counts.items() if count}


def test_transposed_operands(numbers):
    a, bs, _, (expected,) = operands_of(numbers, "dense")
    check_tilings(transposed(a), [bs[0].contiguous()], Epilogue(), expected)


@FORMS
def test_shares_that_lie_past_the_end(numbers, form):
    """They are not loaded, and what a stage holds in their place must not reach a result."""
    for rows, columns in [(1, 8), (65, 72), (130, 264)]:
        a, bs, encoding, (expected,) = operands_of(numbers, form, size=(rows, columns))
        check_tilings(a, bs, Epilogue(encoding=encoding), expected)


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize(("rows", "along_rows"), [(M, True), (M - 2, True), (M, False)])
def test_block_scales_in_any_layout(numbers, narrow, rows, along_rows):
    """Only aligned neighbours take a bulk copy. K is long enough for several batches of scales."""
    a = encode(numbers, "block", rows, 4400)
    b = in_lines(numbers, N, 4400) if narrow else encode(numbers, "block", N, 4400, is_weight=True)
    scales = (transposed(a.scale), b.scale.contiguous()) if along_rows else (a.scale, b.scale)
    encoding = Encoding(scales[0], scales[1:], blocked=True, scales_columns=narrow)
    check_tilings(a.values, [b.values], Epilogue(encoding=encoding), a.dense @ b.dense)


@FORMS
def test_terms_into_fp32(numbers, form):
    a, bs, encoding, (plain,) = operands_of(numbers, form)
    if form == "dense":
        a, bs = transposed(a), [bs[0].contiguous()]
    bias, c = numbers(N), numbers(M, N, dtype=torch.float32)
    epilogue = Epilogue(2, 1, c, (bias,), None, c.new_zeros(()), encoding)
    check_tilings(a, bs, epilogue, 2 * plain + c + bias, torch.float32)


@FORMS
def test_swiglu(numbers, form):
    a, bs, encoding, (gate, up) = operands_of(numbers, form, 2)
    biases = numbers(N), numbers(N)
    epilogue = Epilogue(1, 1, None, biases, "swiglu", gate.new_zeros(()), encoding)
    check_tilings(a, bs, epilogue, F.silu(gate + biases[0]) * (up + biases[1]))


@pytest.mark.parametrize("form", ["dense", "row", "block"])
def test_groups_of_rows(numbers, form):
    a, bs, encoding, (products,) = operands_of(numbers, form, batches=(len(ENDS),))
    expected = torch.zeros_like(products[0])
    a.view(torch.uint8)[ENDS[-1] :] = 0xFF  # NaN, where no group is
    if encoding.a_scale is not None:
        encoding.a_scale[ENDS[-1] :] = torch.nan
    for product, start, end in zip(products, [0, *ENDS], ENDS, strict=False):
        expected[start:end] = product[start:end]
    offsets = torch.tensor(ENDS, dtype=torch.int32, device=a.device)
    check_tilings(a, bs, Epilogue(encoding=encoding._replace(offsets=offsets)), expected)


def test_groups_of_depth(numbers):
    a, b = numbers(M, 328).T, numbers(M, 520)
    parts = map(slice, [0, *ENDS], ENDS)
    expected = torch.stack([a[:, part].float() @ b[part].float() for part in parts])
    offsets = torch.tensor(ENDS, dtype=torch.int32, device=a.device)
    check_tilings(a, [b], Epilogue(encoding=Encoding(offsets=offsets)), expected)


def normal(numbers, *shape):
    return torch.randn(shape, generator=numbers.generator, device=numbers.device).bfloat16()


def assert_all_alike(pairs):
    """`pairs` has two tensors for each tiling."""
    counts = {str(tiling): int((one != other).sum()) for tiling, (one, other) in pairs.items()}
    wrong = {tiling: count for tiling, count in counts.items() if count}
    assert not wrong, f"differing elements in {len(wrong)} of {len(counts)} tilings: {wrong}"


# Fewer than eight leaves are one rank's share, which it sends in fp32 unless it is a single leaf.
@pytest.mark.parametrize(
    ("number", "dtype", "activation"),
    [
        (8, torch.bfloat16, None),
        (8, torch.bfloat16, "geglu"),
        (4, torch.float32, None),
        (2, torch.float32, None),
        (1, torch.bfloat16, None),
    ],
    ids=str,
)
def test_invariant_tilings_give_the_same_bits(numbers, number, dtype, activation):
    for depth in (64, 320):  # of a leaf: one step, and more than the fewest stages
        leaves, a = Leaves(number, depth, rounded=True), normal(numbers, M, number * depth)
        bs = [normal(numbers, N, number * depth).T / 32 for _ in range(2 if activation else 1)]
        epilogue = Epilogue(activation=activation, leaves=leaves)
        results = dict(each_tiling(a, bs, epilogue, (M, N), dtype))
        first = next(iter(results.values()))
        assert_all_alike({tiling: (result, first) for tiling, result in results.items()})

        # With exact leaves the bits differ only where a leaf lies at the edge of a rounding.
        products = [exact.multiply(a, b, leaves) for b in bs]
        expected = products[0].to(dtype)
        if activation:
            epilogue.apply(products, [expected])
        assert (first != expected).float().mean() < 0.01
        torch.testing.assert_close(first, expected, rtol=0.05, atol=0.1)


def test_equal_rows_get_equal_bits_in_every_tiling(numbers):
    """Without `invariant` too. Seven rows repeat, so each comes to every place in a tile."""
    a = normal(numbers, 7, 2048)[kinds := torch.arange(M, device=numbers.device) % 7]
    results = each_tiling(a, [normal(numbers, N, 2048).T], Epilogue(), (M, N))
    pairs = {tiling: (result, result[kinds]) for tiling, result in results}
    assert {tiling.splits for tiling in pairs} >= {1, 2, 4}
    assert_all_alike(pairs)
