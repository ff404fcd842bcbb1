"""Every tiling of the Hopper kernel, which the analytic choice would not reach on small shapes."""

import pytest
import torch
import torch.nn.functional as F

from distgemm.ops.scales import encode_scales
from distgemm.spec.encoding import Encoding
from distgemm.spec.epilogue import Epilogue
from distgemm.spec.frame import EagerFrame
from distgemm.spec.matrices import Matrices
from tests.encoded import encode
from tests.exact import Numbers
from tests.ops.test_gemm import assert_rounded, transposed

pytestmark = pytest.mark.gpu

M, N, K = 1000, 1496, 592
ENDS = [0, 130, 130, 131, 400, 912]


@pytest.fixture
def numbers():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return Numbers(torch.device("cuda"))


def check_tilings(a, bs, epilogue, expected, dtype=torch.bfloat16):
    from distgemm.cuda.driver import get_device
    from distgemm.gemms.hopper import launch, local, precompile, tilings

    configs = tilings.configs_for(launch.variant_of("local", a, bs, dtype, epilogue, 1))
    list(precompile.compile_in_parallel([config.recipe() for config in configs]))
    assert configs
    wrong = {}
    for config in configs:
        outputs = [torch.full_like(expected, torch.nan, dtype=dtype)]
        if epilogue.amax is not None:
            epilogue.amax.zero_()
        # Few SMs, so that each takes several tiles.
        local.prepare(get_device(0), 12, Matrices(a, bs, outputs, epilogue), config)()
        try:
            assert_rounded(outputs[0], expected)
            assert epilogue.amax is None or epilogue.amax == outputs[0].abs().max()
        except AssertionError as error:
            wrong[str(config.tiling)] = " ".join(str(error).split())[:160]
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
        encoding = encode_scales(EagerFrame(numbers.device), a.values, values, a.scale, named)
    return a.values, values, encoding, products


FORMS = pytest.mark.parametrize("form", ["dense", "row", "block", "sparse"])


@FORMS
def test_plain(numbers, form):
    for depth in (K, 16, 256):  # the short ones leave several tiles in the stages
        a, bs, encoding, (expected,) = operands_of(numbers, form, depth=depth)
        if encoding.blocked == (form == "block"):
            check_tilings(a, bs, Epilogue(encoding=encoding), expected)


@FORMS
def test_shares_that_lie_past_the_end(numbers, form):
    """They are not loaded, and what a stage holds in their place must not reach a result."""
    for rows, columns in [(1, 8), (65, 72), (130, 264)]:
        a, bs, encoding, (expected,) = operands_of(numbers, form, size=(rows, columns))
        check_tilings(a, bs, Epilogue(encoding=encoding), expected)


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
