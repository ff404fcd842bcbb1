"""A short cut for a call that differs from an earlier one only in its tensors' addresses.

Checking, folding and planning cost the host several times as much as the launch itself.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from ..spec.encoding import PLAIN, Encoding
from ..spec.epilogue import Epilogue
from ..spec.sparse import SparseWeight
from ..spec.work import Multiply, Work
from .operands import Operands
from .results import Results, byte_span

_TENSORS = {torch.Tensor, torch.nn.Parameter}
_PLAIN_VALUES = {type(None), bool, int, float, str, torch.dtype}


def _describe(value: Any) -> object:
    """Of a tensor, only its layout."""
    kind = type(value)
    if kind in _TENSORS:
        return value.shape, value.stride(), value.dtype, value.get_device(), value.data_ptr() % 16
    if kind is list or kind is tuple:
        return tuple(map(_describe, value))
    if kind is SparseWeight:
        return tuple(value.shape), _describe(value.blocks)
    return _describe_option(value)


def _describe_option(value: Any) -> object:
    kind = type(value)
    if kind in _PLAIN_VALUES:
        return kind, value
    if kind is list or kind is tuple:
        return tuple(map(_describe_option, value))
    raise TypeError  # such as sizes in a tensor, whose values would matter


def fingerprint(
    keywords: Mapping[str, object], a: object, b: object, *options: object
) -> Hashable | None:
    """All that a call's checks and plan depend on; None if some argument is unusual."""
    try:
        return (
            *keywords,
            *map(_describe, (a, b, *keywords.values())),
            *map(_describe_option, options),
        )
    except (TypeError, RuntimeError):  # a sparse tensor has no strides
        return None


def _listed(value: Any) -> Sequence[Any]:
    return value if type(value) is list or type(value) is tuple else (value,)


class Repeat:
    def __init__(self, launch: Multiply, operands: Operands, results: Results) -> None:
        self._launch, self._pack = launch, operands.packer()
        self._shapes = [tensor.shape for tensor in results.tensors]
        self._dtype = operands.out_dtype
        epilogue = results.epilogue
        # It must not keep the first call's tensors alive.
        self._epilogue = Epilogue(epilogue.alpha, epilogue.beta, activation=epilogue.activation)
        self._reads_c, self._has_biases = epilogue.c is not None, bool(epilogue.biases)
        self._is_sparse, self._blocked = (
            bool(epilogue.encoding.compressed),
            epilogue.encoding.blocked,
        )
        self._is_encoded = epilogue.encoding is not PLAIN
        self._has_tensors = self._is_encoded or any(
            term is not None for term in (epilogue.c, epilogue.amax, *epilogue.biases)
        )
        inputs = (operands.a, *operands.bs, *operands.sides, *operands.biases, operands.c)
        self._input_spans = [0 if tensor is None else byte_span(tensor) for tensor in inputs]
        self._output_spans = [byte_span(tensor) for tensor in results.tensors]

    @classmethod
    def of(
        cls, launch: Multiply, operands: Operands, results: Results, work: Work
    ) -> "Repeat | None":
        """None if the call made copies or left results out."""
        if not all(tensor.numel() for tensor in results.tensors):
            return None
        given = (
            operands.a,
            *operands.bs,
            *operands.sides,
            *results.tensors,
            operands.c,
            operands.amax,
        )
        used = (
            work.a,
            *work.bs,
            *work.epilogue.encoding.tensors(),
            *work.outputs,
            work.epilogue.c,
            work.epilogue.amax,
        )
        same = all(
            x is None or y is None or x.data_ptr() == y.data_ptr()
            for x, y in zip(given, used, strict=True)
        )
        return cls(launch, operands, results) if same else None

    def __call__(self, a: torch.Tensor, b: Any, keywords: Mapping[str, Any]) -> Any:
        """Returns None, having done nothing, if `out` or `amax` overlaps an input."""
        bs, epilogue = _listed(b), self._epilogue
        if self._has_tensors:
            if self._is_sparse:
                bs = [weight.blocks for weight in bs]
            epilogue = self._epilogue_of(bs, keywords)
        out, amax = keywords.get("out"), epilogue.amax
        given = [] if out is None else list(_listed(out))
        if given or amax is not None:
            inputs = (a, *bs, *epilogue.encoding.tensors(), *epilogue.biases, epilogue.c)
            written = [*zip(given, self._output_spans, strict=False)]
            if self._overlap(written if amax is None else [*written, (amax.detach(), 4)], inputs):
                return None
            torch.autograd.graph.increment_version(given)
        if amax is not None:
            amax.detach().zero_()
        outputs = given or [a.new_empty(shape, dtype=self._dtype) for shape in self._shapes]
        self._launch(a, bs, outputs, epilogue)
        return self._pack(outputs)

    def _epilogue_of(self, bs: Sequence[torch.Tensor], keywords: Mapping[str, Any]) -> Epilogue:
        alpha, beta, _, _, activation, _, encoding = self._epilogue
        if self._is_encoded:
            a_scale = keywords.get("a_scale")
            b_scales = () if a_scale is None else tuple(_listed(keywords["b_scale"]))
            compressed = tuple(bs) if self._is_sparse else ()
            encoding = Encoding(a_scale, b_scales, self._blocked, compressed, keywords.get("offs"))
        c = keywords["c"] if self._reads_c else None
        biases = tuple(_listed(keywords["bias"])) if self._has_biases else ()
        return Epilogue(alpha, beta, c, biases, activation, keywords.get("amax"), encoding)

    def _overlap(
        self, written: list[tuple[torch.Tensor, int]], inputs: tuple[torch.Tensor | None, ...]
    ) -> bool:
        for output, length in written:
            start = output.data_ptr()
            for index, (tensor, span) in enumerate(zip(inputs, self._input_spans, strict=True)):
                if tensor is None or (tensor is output and index == len(inputs) - 1):  # c in place
                    continue
                if -span < tensor.data_ptr() - start < length:
                    return True
        return False
