"""Checks a call's arguments, as far as one rank can on its own."""

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import torch

from ..cuda.arguments import ACTIVATIONS
from ..spec.dtypes import DTYPES, is_fp8, is_supported, result_dtype
from ..spec.encoding import PLAIN, Encoding
from ..spec.sparse import SparseWeight
from .scales import encode_scales

Shape = tuple[int, ...]
Tensors = torch.Tensor | Sequence[torch.Tensor]
Weight = torch.Tensor | SparseWeight
Weights = Weight | Sequence[Weight]

_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


class Keywords(TypedDict, total=False):
    """What every operation takes besides its operands."""

    bias: torch.Tensor | Sequence[torch.Tensor | None] | None
    c: torch.Tensor | None
    alpha: float
    beta: float | None
    activation: str | None
    out: Tensors | None
    out_dtype: torch.dtype | None
    a_scale: torch.Tensor | None
    b_scale: Tensors | None
    amax: torch.Tensor | None


def _tensor(
    name: str, value: Any, device: torch.device | None, *, may_be_fp8: bool = False
) -> torch.Tensor:
    if type(value) is not torch.Tensor:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
        if type(value).__torch_dispatch__ is not _PLAIN_DISPATCH:
            raise TypeError(f"{name} must be a plain tensor, not a {type(value).__name__}")
    if value.layout is not torch.strided:
        raise TypeError(f"{name} must be dense, but has layout {value.layout}")
    if not (is_supported(value.dtype) or (may_be_fp8 and is_fp8(value.dtype))):
        raise TypeError(f"{name} has dtype {value.dtype}; use one of {', '.join(DTYPES)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the call runs on {device}")
    return value.detach() if value.requires_grad else value


def _is_unaligned(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.data_ptr() % 16 != 0


def _check_writable(name: str, tensor: torch.Tensor) -> None:
    if any(n > 1 and step == 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True)):
        raise ValueError(f"{name} is an expanded tensor, whose elements share memory")
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{name} was made in inference mode, and cannot be written outside it")


def _number(name: str, value: object) -> float:
    if type(value) is not float and not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number, not {type(value).__name__}")
    return float(value)


def _named(name: str, value: Any, count: int) -> list[tuple[str, Any]]:
    """An argument that has an entry for each `b`, or for each result."""
    if not isinstance(value, list | tuple):
        if count != 1:
            raise ValueError(f"{name} must be a list of {count}, like b")
        return [(name, value)]
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries, but needs {count}")
    return [(f"{name}[{index}]", entry) for index, entry in enumerate(value)]


def check_dim(dim: object, ndim: int, of: str) -> int:
    if type(dim) is not int or not -ndim <= dim < ndim:
        raise ValueError(f"dim must index the {ndim} dimensions of {of}, but is {dim!r}")
    return dim % ndim


def check_sizes(sizes: Any, ranks: int) -> Shape | None:
    if sizes is None:
        return None
    try:
        checked = tuple(map(operator.index, sizes))
    except TypeError:
        raise TypeError(f"sizes must be a sequence of integers, not {sizes!r:.200}") from None
    if len(checked) != ranks or min(checked) < 0:
        raise ValueError(f"sizes must be {ranks} non-negative integers, not {list(checked)}")
    return checked


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


class Operands:
    """Raises TypeError or ValueError, naming the argument. With no `device`, `a` sets it."""

    def __init__(
        self,
        a: torch.Tensor,
        b: Weights,
        device: torch.device | None,
        *,
        batched: bool = False,
        return_preactivations: bool = False,
        bias: torch.Tensor | Sequence[torch.Tensor | None] | None = None,
        c: torch.Tensor | None = None,
        alpha: float = 1.0,
        beta: float | None = None,
        activation: str | None = None,
        out: Tensors | None = None,
        out_dtype: torch.dtype | None = None,
        a_scale: torch.Tensor | None = None,
        b_scale: Tensors | None = None,
        amax: torch.Tensor | None = None,
    ) -> None:
        self.a = _tensor("a", a, device, may_be_fp8=True)
        self.device = device or self.a.device
        if self.a.dim() == 0 or self.device.type not in ("cpu", "cuda"):
            raise ValueError("a must have at least one dimension, and be on the CPU or a CUDA GPU")
        self.b_is_list = isinstance(b, list | tuple)
        self.encoding = PLAIN
        self.sides: list[torch.Tensor] = []  # the encoding's tensors, as the caller gave them
        self.bs = self._check_bs(b, batched)
        if is_fp8(self.a.dtype) or a_scale is not None or b_scale is not None:
            self.encoding = self._check_scales(a_scale, b_scale)

        check_choice("activation", activation, ACTIVATIONS)
        self.activation, self.gated = activation, activation == "swiglu"
        self.widths = tuple([b.shape[-1] for b in self.bs])
        if self.gated:
            if len(self.bs) != 2 or self.widths[0] != self.widths[1]:
                raise ValueError("activation='swiglu' needs b=[gate, up], both of one shape")
            self.widths = self.widths[:1] * (3 if return_preactivations else 1)
        elif return_preactivations:
            raise ValueError("return_preactivations needs activation='swiglu'")

        self.alpha, self.beta = (
            _number("alpha", alpha),
            1.0 if beta is None else _number("beta", beta),
        )
        self.c = None if c is None else _tensor("c", c, self.device)
        if c is None and beta not in (None, 0):
            raise ValueError(f"beta is {beta}, but there is no c for it to scale")
        if c is not None and len(self.bs) > 1:
            raise ValueError("c cannot be combined with several b")
        # The shapes that must fit the result: the argument's name, which result, and the shape.
        self.given: list[tuple[str, int, Shape]] = [] if c is None else [("c", 0, tuple(c.shape))]
        if self.beta == 0:
            self.c = None  # as in BLAS, it is then not read, NaN or not
        self.biases = () if bias is None else self._check_biases(bias)
        self.outs = () if out is None else self._check_outs(out)
        self.out_dtype = self._check_out_dtype(out_dtype)
        self.amax = None if amax is None else self._check_amax(amax)

    def _check_bs(self, b: Any, batched: bool) -> list[torch.Tensor]:
        if self.b_is_list and not b:
            raise ValueError("b is an empty list")
        bs, compressed, a = [], [], self.a
        for name, entry in _named("b", b, len(b) if self.b_is_list else 1):
            if isinstance(entry, SparseWeight):
                self.sides.append(blocks := _tensor(name, entry.blocks, self.device))
                compressed.append(blocks.clone() if _is_unaligned(blocks) else blocks)
                entry = compressed[-1].as_strided(entry.shape, (0, 0))
            bs.append(matrix := _tensor(name, entry, self.device, may_be_fp8=True))
            if matrix.dtype != a.dtype and not (is_fp8(matrix.dtype) and is_fp8(a.dtype)):
                raise TypeError(f"{name} has dtype {matrix.dtype}, but a has {a.dtype}")
            if matrix.dtype != bs[0].dtype or len(compressed) not in (0, len(bs)):
                raise TypeError(f"{name} and b[0] must have one dtype, and both be sparse or dense")
            if matrix.dim() != 2 and not (batched and matrix.dim() > 2):
                raise ValueError(f"{name} must be a matrix, but has shape {tuple(matrix.shape)}")
            if len(bs) > 1 and matrix.shape[:-1] != bs[0].shape[:-1]:
                raise ValueError(f"{name} and b[0] may differ only in their last dimension")
        if compressed:
            self.encoding = Encoding(compressed=tuple(compressed))
        return bs

    def _check_scales(self, a_scale: Any, b_scale: Any) -> Encoding:
        if not is_fp8(self.a.dtype):
            raise TypeError(f"a_scale and b_scale are for FP8 operands, but a has {self.a.dtype}")
        if a_scale is None or b_scale is None:
            raise ValueError("FP8 operands need a_scale and b_scale; distgemm.quantize makes them")
        of_a = _tensor("a_scale", a_scale, self.device)
        named = _named("b_scale", b_scale, len(self.bs))
        of_bs = [(name, _tensor(name, entry, self.device)) for name, entry in named]
        self.sides = [of_a, *(scale for _, scale in of_bs)]
        return encode_scales(self.a, self.bs, of_a, of_bs)

    def _check_amax(self, amax: torch.Tensor) -> torch.Tensor:
        _tensor("amax", amax, self.device)
        if amax.dtype != torch.float32 or amax.numel() != 1:
            raise ValueError("amax must be a float32 tensor of one element")
        _check_writable("amax", amax)
        return amax.detach()

    def check_depth(self) -> None:
        if self.a.shape[-1] != self.bs[0].shape[-2]:
            raise ValueError(
                f"b has shape {tuple(self.bs[0].shape)}, which cannot multiply a of shape "
                f"{tuple(self.a.shape)}; for a Linear, pass weight.T"
            )

    def _check_biases(self, bias: Any) -> tuple[torch.Tensor | None, ...]:
        biases = []
        for index, (name, entry) in enumerate(_named("bias", bias, len(self.bs))):
            biases.append(None if entry is None else _tensor(name, entry, self.device))
            if entry is not None:
                self.given.append((name, 0 if self.gated else index, tuple(entry.shape)))
        return tuple(biases) if any(bias is not None for bias in biases) else ()

    def _check_outs(self, out: Any) -> tuple[torch.Tensor, ...]:
        outs = []
        for index, (name, entry) in enumerate(_named("out", out, len(self.widths))):
            _tensor(name, entry, self.device)
            _check_writable(name, entry)
            self.given.append((name, index, tuple(entry.shape)))
            outs.append(entry)
        return tuple(outs)

    def _check_out_dtype(self, out_dtype: torch.dtype | None) -> torch.dtype:
        if out_dtype is None:
            out_dtype = self.outs[0].dtype if self.outs else result_dtype(self.a.dtype)
        if not is_supported(out_dtype):
            raise TypeError(f"out_dtype is {out_dtype!r}; use one of {', '.join(DTYPES)}")
        for out in self.outs:
            if out.dtype != out_dtype:
                raise TypeError(f"out has dtype {out.dtype}, but the result has {out_dtype}")
        return out_dtype

    def packer(self) -> Callable[[list[torch.Tensor]], Any]:
        """Puts the results in the form that the call returns."""
        if self.gated and len(self.widths) > 1:
            return tuple
        return list if self.b_is_list and not self.gated else operator.itemgetter(0)


def check_given(
    given: Sequence[tuple[str, int, Shape]], results: Sequence[Shape], where: str = ""
) -> None:
    for name, index, shape in given:
        needed = results[index][-1:] if name.startswith("bias") else results[index]
        if shape != needed:
            raise ValueError(f"{where}{name} has shape {shape}, but must have shape {needed}")
