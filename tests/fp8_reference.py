"""What docs/layers.md says that training in FP8 computes, in plain torch on whole tensors."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.encoded import E4M3, E5M2

GATES = {"swiglu": F.silu, "geglu": F.gelu, "geglu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def rounded(matrices, scaling, dtype=E4M3, height=1):
    """Each matrix after a trip through FP8. They share any scale for the tensor."""
    tiny, limit = torch.finfo(torch.float32).tiny, torch.finfo(dtype).max
    everything = torch.cat([torch.zeros(1), *(matrix.flatten() for matrix in matrices)])
    results = []
    for matrix in matrices:
        largest = everything.abs().max()
        if scaling == "block" and matrix.numel():
            pooled = F.max_pool2d(matrix.abs()[None], (height, 128), ceil_mode=True)[0]
            largest = pooled.repeat_interleave(height, 0).repeat_interleave(128, 1)
            largest = largest[: matrix.shape[0], : matrix.shape[1]]
        scale = (largest / limit).clamp_min(tiny)
        results.append((matrix / scale).to(dtype).float() * scale)
    return results


class _Products(torch.autograd.Function):
    """One rank's `x @ weight.T` for each weight. `gathered` names what arrives in FP8."""

    @staticmethod
    def forward(ctx, scaling, gathered, x, *weights):
        ctx.scaling, ctx.gathered, ctx.x = scaling, gathered, x
        ctx.weights = rounded(weights, scaling, height=128)
        return tuple(rounded([x], scaling)[0] @ weight.T for weight in ctx.weights)

    @staticmethod
    def backward(ctx, *grads):
        scaling, dtype = ctx.scaling, E5M2 if ctx.scaling == "tensor" else E4M3
        straight = rounded(grads, scaling, dtype)
        of_x = sum(grad @ weight for grad, weight in zip(straight, ctx.weights, strict=True))
        x = rounded([ctx.x], scaling)[0] if ctx.gathered == "input" else ctx.x
        grads = straight if ctx.gathered == "grad" else grads
        lefts = rounded([grad.T for grad in grads], scaling, dtype)
        return None, None, of_x, *(left @ rounded([x.T], scaling)[0].T for left in lefts)


class Reference(NamedTuple):
    """Takes fp32 tensors on the CPU, and plays every rank."""

    group: object
    scaling: str
    sequence_parallel: bool

    def _products(self, gathered, x, weights):
        gathered = gathered if self.sequence_parallel and self.group.size > 1 else None
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        results = _Products.apply(self.scaling, gathered, rows, *weights)
        return [result.view(*x.shape[:-1], result.shape[1]) for result in results]

    def _shards(self, tensor, dim):
        return tensor.split(self.group.split(tensor.shape[dim]), dim)

    def column(self, x, linears):
        ranks = zip(*(self._shards(linear.weight, 0) for linear in linears), strict=True)
        parts = zip(*(self._products("input", x, weights) for weights in ranks), strict=True)
        results = [torch.cat(own, -1) for own in parts]
        return [_with_bias(*pair) for pair in zip(results, linears, strict=True)]

    def row(self, x, linear):
        ranks = zip(self._shards(x, -1), self._shards(linear.weight, 1), strict=True)
        return _with_bias(sum(self._products("grad", a, [w])[0] for a, w in ranks), linear)

    def mlp(self, x, plain, dtype=torch.float32, activation="swiglu"):
        """`dtype` is that of the tensors between the GEMMs."""
        gate, up = self.column(x, [plain.gate_proj, plain.up_proj])
        return self.row(_Gated.apply(gate, up, dtype, GATES[activation]), plain.down_proj)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up, dtype, function):
        ctx.function = function
        ctx.gate, ctx.up, ctx.dtype = gate.to(dtype).float(), up.to(dtype).float(), dtype
        return (function(gate) * up).to(dtype).float()

    @staticmethod
    def backward(ctx, grad):
        grad = grad.to(ctx.dtype).float()
        activated, of_gate = torch.autograd.functional.vjp(ctx.function, ctx.gate, grad * ctx.up)
        return *(x.to(ctx.dtype).float() for x in (of_gate, grad * activated)), None, None


def _with_bias(result, linear):
    return result if linear.bias is None else result + linear.bias
