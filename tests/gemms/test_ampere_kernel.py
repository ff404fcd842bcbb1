"""Every tiling of the Ampere kernel, with the stages of each size of shared memory."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from distgemm.cuda.driver import get_device
from distgemm.gemms.ampere import config as ampere
from distgemm.gemms.ampere import launch
from distgemm.gemms.hopper.launch import addressable, variant_of
from distgemm.gemms.hopper.precompile import compile_in_parallel
from distgemm.spec.epilogue import IDENTITY, Epilogue
from distgemm.spec.frame import EagerFrame
from distgemm.spec.matrices import Matrices
from tests.exact import Numbers
from tests.ops.test_gemm import assert_rounded

pytestmark = pytest.mark.gpu

M, N, K = 300, 523, 333
SMS = 2  # so that each takes several tiles
LAYOUTS = list(itertools.product((True, False), repeat=2))


@pytest.fixture
def numbers():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs an Ampere GPU or a later one")
    return Numbers(torch.device("cuda"))


def among_nans(matrix, by_rows=True):
    """The kernel can load it in place, and a value from beyond its edges would show."""
    if not by_rows:
        return among_nans(matrix.mT).mT
    *batches, rows, columns = matrix.shape
    frame = matrix.new_full((*batches, rows + 1, columns // 8 * 8 + 8), torch.nan)
    return frame[..., :rows, :columns].copy_(matrix)


def check(a, bs, epilogue, expected, dtype=None, kilobytes=99):
    gpu, dtype, wrong = get_device(0), dtype or a.dtype, []
    limit = min(1024 * kilobytes, ampere.shared_limit(gpu.capability))
    a, bs, *_ = addressable(frame := EagerFrame(a.device), Matrices(a, bs, [], epilogue))
    variant = variant_of("local", a, bs, dtype, epilogue, len(expected))
    configs = [ampere.AmpereConfig(tiling, variant) for tiling in ampere.TILINGS]
    list(compile_in_parallel([config.recipe(gpu.capability, limit) for config in configs]))
    for config in configs:
        outputs = [among_nans(torch.full_like(each, torch.nan, dtype=dtype)) for each in expected]
        if epilogue.amax is not None:
            epilogue.amax.zero_()
        with (
            mock.patch.object(launch, "shared_limit", return_value=limit),
            mock.patch.object(launch, "load_kernel", launch.load_kernel.__wrapped__),
        ):
            frame.add(launch.prepare(gpu, SMS, Matrices(a, bs, outputs, epilogue), config))
        try:
            for output, each in zip(outputs, expected, strict=True):
                assert_rounded(output, each)
                assert output._base.isfinite().sum() == output.numel(), "it wrote past an edge"
            assert epilogue.amax is None or epilogue.amax == outputs[0].abs().max()
        except AssertionError as error:
            wrong.append(f"{config.tiling}: {' '.join(str(error).split())[:240]}")
    assert not wrong, "\n".join([f"{a.shape} x {bs[0].shape}, {kilobytes} KB, {variant}", *wrong])


@pytest.mark.parametrize(("a_k_major", "b_k_major"), LAYOUTS)
def test_layouts_and_edges(numbers, a_k_major, b_k_major):
    dtype = torch.bfloat16 if a_k_major else torch.float16
    for m, n, k in [(M, N, K), (130, 264, 64), (1, 8, 1), (65, 1, 136), (9, 9, 0)]:
        a, b = numbers(m, k, dtype=dtype), numbers(k, n, dtype=dtype)
        expected = [a.float() @ b.float()]
        check(among_nans(a, a_k_major), [among_nans(b, not b_k_major)], IDENTITY, expected)


@pytest.mark.parametrize("kilobytes", [163, 227])
def test_more_stages(numbers, kilobytes):
    for k in (K, 16, 128, 512):
        a, b = numbers(M, k), numbers(N, k).T
        expected = [a.float() @ b.float()]
        check(among_nans(a), [among_nans(b, False)], IDENTITY, expected, kilobytes=kilobytes)


def test_batches_with_terms_into_fp32(numbers):
    a, bias, c = numbers(3, 70, K), numbers(N), numbers(3, 70, N, dtype=torch.float32)
    for b in (numbers(3, N, K).mT, numbers(N, K).mT):
        epilogue = Epilogue(2, -3, c, (bias,), "relu", c.new_zeros(()))
        expected = F.relu(2 * a.float() @ b.float() - 3 * c + bias)
        check(a, [b], epilogue, [expected], torch.float32)


def test_panels(numbers):
    a, widths = numbers(M, 72), (264, 8, 129)
    bs, biases = [numbers(n, 72).T for n in widths], (numbers(264), None, numbers(129))
    expected = [a.float() @ b.float() for b in bs]
    expected[0] += biases[0]
    expected[2] += biases[2]
    check(a, bs, Epilogue(biases=biases), expected)


@pytest.mark.parametrize("b_k_major", [True, False])
def test_swiglu(numbers, b_k_major):
    a, biases = numbers(M, K), (numbers(N), numbers(N))
    bs = [among_nans(numbers(K, N), not b_k_major) for _ in biases]
    gate, up = (a.float() @ b.float() + bias for b, bias in zip(bs, biases, strict=True))
    epilogue = Epilogue(1, 1, None, biases, "swiglu", gate.new_zeros(()))
    check(a, bs, epilogue, [F.silu(gate) * up, gate, up][: 3 if b_k_major else 1])
