"""`gemm` and `grouped_gemm`, on one device."""

from collections.abc import Callable, Sequence

import torch

from ..runtime.call import Agreed
from ..spec.frame import Frame
from ..spec.matrices import Matrices
from ..spec.spec import Shape, Spec, having
from .operands import Operands, check_given, empty_results, widths_of
from .results import Folding, Results


class Gemm(Operands):
    batched = quantizes = True

    _folding = Folding()
    _leading: Shape  # the results' dimensions before the last

    def check(self) -> None:
        self.check_depth()
        if self.bs[0].dim() == 2:
            self._leading = tuple(self.a.shape[:-1])
            self.a = self._folding.fold(self.frame, self.a)
        else:
            self._fold_batches()
        check_given(self.given, self._shapes())

    def _shapes(self) -> list[Shape]:
        return [(*self._leading, width) for width in self.widths]

    def _fold_batches(self) -> None:
        a, b, encoding = self.a, self.bs[0], self.encoding
        try:
            batches = _batches(a, b)
        except RuntimeError:
            raise ValueError(
                f"b has batch dimensions {tuple(b.shape[:-2])}, which do not broadcast "
                f"with a's {tuple(a.shape[:-2])}"
            ) from None
        self._leading, self._folding = (*batches, a.shape[-2]), Folding(batched=True)

        def fold(tensor: torch.Tensor) -> torch.Tensor:
            return self._folding.fold(self.frame, tensor.expand(*batches, -1, -1))

        self.a, self.bs = fold(a), [*map(fold, self.bs)]
        if encoding.a_scale is not None:
            self.encoding = encoding._replace(
                a_scale=encoding.a_scale.expand(*batches, -1, -1),  # the results fold it
                b_scales=tuple(map(fold, encoding.b_scales)),
            )

    def bind(
        self,
        frame: Frame,
        agreed: Agreed | None,
        aliased: tuple[bool, ...],
        execute: Callable[[Matrices], None],
    ) -> list[torch.Tensor]:
        leaves = self.leaves_of(self.a.shape[-1])
        results = Results(frame, self, self._shapes(), self._folding, aliased, leaves)
        execute(Matrices(self.a, self.bs, results.matrices, results.epilogue))
        return results.publish()

    @staticmethod
    def fake(
        spec: Spec, tensors: Sequence[torch.Tensor], rank: int, ranks: int
    ) -> list[torch.Tensor]:
        a, b, *_ = tensors
        leading: Sequence[int] = a.shape[:-1]
        if b.dim() > 2 and not spec.sparse_shapes:
            leading = (*_batches(a, b), a.shape[-2])
        return empty_results(spec, a, leading, widths_of(spec, tensors))


def _batches(a: torch.Tensor, b: torch.Tensor) -> Shape:
    return tuple(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))  # type: ignore[no-untyped-call]


class GroupedGemm(Gemm):
    """Many products in one launch, whose sizes stay on the device."""

    any_dtype: tuple[str, ...] = ("offs",)

    def check(self) -> None:
        a, b, offs = self.a, self.bs[0], self.single("offs")
        if self.encoding.compressed:
            raise TypeError("grouped_gemm takes no sparse b")
        if self.biases or self.single("c") is not None:
            raise ValueError("grouped_gemm takes no bias or c")
        if not {a.dim(), b.dim()} <= {2, 3}:
            raise ValueError(f"a and b must have 2 or 3 dimensions, not {a.dim()} and {b.dim()}")
        self.check_depth()
        if a.dim() == b.dim() == 3:
            if offs is not None or len(a) != len(b):
                raise ValueError("a and b with 3 dimensions take no offs, and need as many groups")
            super().check()
            return
        if offs is None or offs.dtype != torch.int32 or offs.dim() != 1:
            raise TypeError(OFFSETS_RULE)
        name, stack = ("a", a) if a.dim() == 3 else ("b", b)
        if len(offs) == 0 or (stack.dim() == 3 and len(stack) != len(offs)):
            stacked = stack.dim() == 3 and len(stack)
            needed = f"{len(stack)}, like {name}" if stacked else "at least one"
            raise ValueError(f"offs has {len(offs)} groups, but needs {needed}")
        if b.dim() == 2 and (self.b_is_list or self.encoding.a_scale is not None):
            raise ValueError(
                "FP8 and lists of b need groups of rows: a [M, K] and b [groups, K, N]"
            )
        if self.spec.invariant and a.dim() == b.dim() == 2:
            raise ValueError("groups of K cannot be invariant, because only the GPU knows their K")
        self.encoding = self.encoding._replace(offsets=self.frame.contiguous(offs))
        self._leading = (a.shape[-2],)
        if a.dim() == 3:  # groups of columns are groups of rows in the transposed product
            self.a, self.bs, self._folding = b.mT, [a.mT], Folding(outermost=1)
        elif b.dim() == 2:
            self._leading, self._folding = (len(offs), len(a)), Folding(batched=True)
        check_given(self.given, self._shapes())

    def bind(
        self,
        frame: Frame,
        agreed: Agreed | None,
        aliased: tuple[bool, ...],
        execute: Callable[[Matrices], None],
    ) -> list[torch.Tensor]:
        def by_rows(matrices: Matrices) -> None:
            """Storing by rows and then transposing is faster than storing by columns."""
            (output,) = matrices.outputs
            rows = frame.empty(output.shape, output.dtype)
            execute(matrices._replace(outputs=[rows]))
            frame.copy(output, rows)

        return super().bind(frame, agreed, aliased, by_rows if self._folding.outermost else execute)

    @staticmethod
    def fake(
        spec: Spec, tensors: Sequence[torch.Tensor], rank: int, ranks: int
    ) -> list[torch.Tensor]:
        a, b, *_ = tensors
        leading: Sequence[int] = a.shape[-2:-1]
        if a.dim() == b.dim():  # a product for each group
            leading = ([*having("offs", spec, tensors), a][0].shape[0], *leading)
        return empty_results(spec, a, leading, widths_of(spec, tensors))


OFFSETS_RULE = "offs must be a vector of int32, with the end of each group"
