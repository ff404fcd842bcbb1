"""What all operations check alike, as far as one rank can on its own."""

import collections
import itertools
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..comm.agreement import MAX_MESSAGE_BYTES
from ..gemms.hopper.config import Variant, default_sent_type, form_of
from ..runtime.call import Agreed, Call, Site
from ..schedules import NOT_INVARIANT, is_invariant, names_of
from ..schedules.program import Collective
from ..spec import signature
from ..spec.activations import ACTIVATIONS, GATED
from ..spec.dtypes import DTYPES, is_fp8, is_supported, name_of, result_dtype
from ..spec.encoding import PLAIN, Encoding
from ..spec.frame import Allocation, Frame, misalignment
from ..spec.leaves import LEAVES, Leaves, leaf_depth
from ..spec.signature import Messages, Shared
from ..spec.spec import Layout, Shape, Spec, check_choice, having, index_in
from .scales import empty_scale, encode_scales

# Asking whether all ranks have the memory takes another exchange, which such calls do not notice.
LARGE_BYTES = 64 << 20

Given = list[tuple[str, int, Shape]]  # an argument's name, the result that it must fit, its shape


class Own(NamedTuple):
    """The part of a signature that may differ between ranks."""

    a_shape: Shape
    b_shape: Shape
    widths: Shape
    given: Given
    sms: int
    blocked: bool  # whether its scales change along K


class Operands(Call):
    """A call's tensors, as placeholders. An operation that multiplies nothing has no `bs`."""

    batched = False
    quantizes = False  # whether its epilogue can give an FP8 result
    any_dtype: tuple[str, ...] = ()  # the arguments whose dtype the operation checks itself

    def __init__(self, spec: Spec, layouts: Sequence[Layout], site: Site) -> None:
        super().__init__(spec, layouts, site)
        self.device, self.frame = site.device or layouts[0].device, Frame()
        self._names, self._layouts = spec.roles.split(","), layouts
        self._roles = collections.defaultdict[str, list[tuple[str, torch.Tensor]]](list)
        for name, layout in zip(self._names, layouts, strict=True):
            self._roles[name.partition("[")[0]].append((name, self._argument(name, layout)))
        self.a = self._roles[self._names[0]][0][1]
        if self.a.dim() == 0 or self.device.type not in ("cpu", "cuda"):
            raise ValueError(
                f"{self._names[0]} must have at least one dimension, "
                "and be on the CPU or a CUDA GPU"
            )
        self.encoding = PLAIN
        self.bs = self._check_bs()
        if self.bs and (is_fp8(self.a.dtype) or self._roles["a_scale"] or self._roles["b_scale"]):
            self.encoding = self._check_scales()
        check_choice("activation", spec.activation, tuple(ACTIVATIONS))
        self.gated = ACTIVATIONS[spec.activation].gated
        self.widths = self._check_widths()
        self.given: Given = []
        self.c, self.biases = self._check_c(), self._check_biases()
        self.outs = [out for _, out in self._roles["out"]]
        self.given += [(name, index_in(name), tuple(out.shape)) for name, out in self._roles["out"]]
        self.out_dtype, self.amax = self._check_out_dtype(), self.single("amax")
        if self.amax is not None and (self.amax.dtype != torch.float32 or self.amax.numel() != 1):
            raise ValueError("amax must be a float32 tensor of one element")
        if self.outs or self.amax is not None:
            self._check_writes()
        if spec.invariant and self.bs and (is_fp8(self.a.dtype) or self.encoding.compressed):
            raise TypeError(
                "invariant=True needs dense operands of 16 or 32 bits, because scales and sparse "
                "blocks do not end where its parts of K do; pass invariant=False"
            )
        self.check()

    @abstractmethod
    def check(self) -> None:
        """What is particular to the operation."""

    @staticmethod
    @abstractmethod
    def fake(spec: Spec, tensors: Sequence[torch.Tensor], rank: int, ranks: int) -> list[Any]:
        """Empty results, all but the amax, for a compiler. The shapes may be symbolic."""

    def single(self, role: str) -> torch.Tensor | None:
        return self._roles[role][0][1] if self._roles[role] else None

    def leaves_of(self, global_depth: int, sharers: int = 1) -> Leaves | None:
        """This rank's, if the call is invariant and so many ranks share that K."""
        if not self.spec.invariant:
            return None
        rounded = default_sent_type(name_of(self.a.dtype), name_of(self.out_dtype)) == "bfloat16"
        return Leaves(LEAVES // sharers, leaf_depth(global_depth), rounded)

    def _argument(self, name: str, layout: Layout) -> torch.Tensor:
        may_be_fp8 = name in ("a", "b") or name.startswith("b[")
        dtype = layout.dtype
        if not (is_supported(dtype) or (may_be_fp8 and is_fp8(dtype)) or name in self.any_dtype):
            raise TypeError(f"{name} has dtype {dtype}; use one of {', '.join(DTYPES)}")
        if layout.device != self.device:
            raise ValueError(f"{name} is on {layout.device}, but the call runs on {self.device}")
        return self.frame.argument(Allocation(*layout[:3]), layout.misalignment)

    def _check_bs(self) -> list[torch.Tensor]:
        bs, compressed, a, shapes = [], [], self.a, self.spec.sparse_shapes
        for index, (name, b) in enumerate(self._roles["b"]):
            if shapes:
                compressed.append(self.frame.copy_of(b) if misalignment(b) else b)
                b = compressed[-1].as_strided(shapes[2 * index : 2 * index + 2], (0, 0))
            bs.append(b)
            if b.dtype != a.dtype and not (is_fp8(b.dtype) and is_fp8(a.dtype)):
                raise TypeError(f"{name} has dtype {b.dtype}, but a has {a.dtype}")
            if b.dtype != bs[0].dtype:
                raise TypeError(f"{name} and b[0] must have one dtype, and both be sparse or dense")
            if b.dim() != 2 and not (self.batched and b.dim() > 2):
                raise ValueError(f"{name} must be a matrix, but has shape {tuple(b.shape)}")
            if index and b.shape[:-1] != bs[0].shape[:-1]:
                raise ValueError(f"{name} and b[0] may differ only in their last dimension")
        if compressed:
            self.encoding = Encoding(compressed=tuple(compressed))
        self.dtype = name_of(a.dtype) if bs else ""
        return bs

    @property
    def b_is_list(self) -> bool:
        return "b[0]" in self._names

    def _check_scales(self) -> Encoding:
        if not is_fp8(self.a.dtype):
            raise TypeError(f"a_scale and b_scale are for FP8 operands, but a has {self.a.dtype}")
        if (a_scale := self.single("a_scale")) is None or not self._roles["b_scale"]:
            raise ValueError("FP8 operands need a_scale and b_scale; distgemm.quantize makes them")
        if len(self._roles["b_scale"]) != len(self.bs):
            raise ValueError(f"b_scale must be a list of {len(self.bs)}, like b")
        scales, is_local = (a_scale, self._roles["b_scale"]), self.spec.operation == "gemm"
        return encode_scales(self.frame, self.a, self.bs, *scales, may_scale_columns=is_local)

    def _check_widths(self) -> Shape:
        widths, spec = tuple([b.shape[-1] for b in self.bs or [self.a]]), self.spec
        if self.gated:
            if len(widths) != 2 or widths[0] != widths[1]:
                raise ValueError(
                    f"activation={spec.activation!r} needs b=[gate, up], both of one shape"
                )
            return widths[:1] * (3 if spec.return_preactivations else 1)
        if spec.return_preactivations:
            raise ValueError(f"return_preactivations needs a gated activation: {', '.join(GATED)}")
        return widths

    def _check_c(self) -> torch.Tensor | None:
        c, beta = self.single("c"), self.spec.beta
        if c is None:
            if beta not in (None, 0):
                raise ValueError(f"beta is {beta:g}, but there is no c for it to scale")
            return None
        if len(self.bs) > 1:
            raise ValueError("c cannot be combined with several b")
        self.given.append(("c", 0, tuple(c.shape)))
        return None if beta == 0 else c  # as in BLAS, it is then not read, NaN or not

    def _check_biases(self) -> tuple[torch.Tensor | None, ...]:
        if not (named := self._roles["bias"]):
            return ()
        self.given += [(n, 0 if self.gated else index_in(n), tuple(t.shape)) for n, t in named]
        biases = {index_in(name): bias for name, bias in named}
        return tuple(map(biases.get, range(len(self.bs))))

    def _check_out_dtype(self) -> torch.dtype:
        if (out_dtype := self.spec.out_dtype) is None:
            out_dtype = self.outs[0].dtype if self.outs else result_dtype(self.a.dtype)
        elif not (is_supported(out_dtype) or (is_fp8(out_dtype) and self.quantizes)):
            raise TypeError(f"out_dtype is {out_dtype!r}; use one of {', '.join(DTYPES)}")
        for out in self.outs:
            if out.dtype != out_dtype:
                raise TypeError(f"out has dtype {out.dtype}, but the result has {out_dtype}")
        return out_dtype

    def check_depth(self) -> None:
        if self.bs and self.a.shape[-1] != self.bs[0].shape[-2]:
            raise ValueError(
                f"b has shape {tuple(self.bs[0].shape)}, which cannot multiply a of shape "
                f"{tuple(self.a.shape)}; for a Linear, pass weight.T"
            )

    def _check_writes(self) -> None:
        slots, spec = range(len(self._names)), self.spec
        self.writes = having("out", spec, slots) + having("amax", spec, slots)
        unread = [*self.writes, *(having("c", spec, slots) if self.c is None else ())]
        self._reads = [slot for slot in slots if slot not in unread]
        self._spans = [_byte_span(layout) for layout in self._layouts]
        for slot in self.writes:
            shape, strides, *_ = self._layouts[slot]
            if any(n > 1 and step == 0 for n, step in zip(shape, strides, strict=True)):
                name = self._names[slot]
                raise ValueError(f"{name} is an expanded tensor, whose elements share memory")

    def aliased(self, tensors: Sequence[torch.Tensor]) -> tuple[bool, ...]:
        starts, spans, names = [t.data_ptr() for t in tensors], self._spans, self._names

        def overlap(one: int, other: int) -> bool:
            return -spans[other] < starts[other] - starts[one] < spans[one]

        def in_place(out: int, read: int) -> bool:
            """Only `c` may be written in place, and only element for element."""
            alike = starts[out] == starts[read] and self._layouts[out] == self._layouts[read]
            return alike and names[read] == "c" and names[out] != "amax"

        for slot in self.writes:
            if tensors[slot].is_inference() and not torch.is_inference_mode_enabled():
                raise ValueError(
                    f"{names[slot]} was made in inference mode, and cannot be written outside it"
                )
        for one, other in itertools.combinations(self.writes, 2):
            # Slices of one tensor may interleave, unless one of them has no gaps.
            gapless = tensors[one].is_contiguous() and tensors[other].is_contiguous()
            if overlap(one, other) and (gapless or starts[one] == starts[other]):
                raise ValueError(f"{names[one]} and {names[other]} share memory")
        return tuple(
            any(overlap(out, read) and not in_place(out, read) for read in self._reads)
            for out in self.writes
        )

    def sign(self, collective: Collective, step: str = "", **shared: Any) -> None:
        """Makes its `message`, with the fields of `Shared` that are the operation's own."""
        spec, b = self.spec, self.bs[0] if self.bs else self.a
        check_choice("schedule", spec.schedule, ("auto", *names_of(collective)))
        if (
            spec.invariant
            and spec.schedule != "auto"
            and not is_invariant(spec.schedule, collective)
        ):
            raise ValueError(f"schedule={spec.schedule!r}: {NOT_INVARIANT}")
        common = {
            "invariant": spec.invariant,
            "dtype": str(self.a.dtype).removeprefix("torch."),
            "b_dtype": str(b.dtype).removeprefix("torch."),
            "sparse": bool(self.encoding.compressed),
            "out_dtype": str(self.out_dtype).removeprefix("torch."),
            "final_activation": spec.final_activation,
            "activation": spec.activation,
            "alpha": spec.alpha,
            "schedule": spec.schedule,
            "capturing": self.site.capturing,
        }
        shapes = tuple(self.a.shape), tuple(b.shape), self.widths
        own = (*shapes, self.given, self.site.sms, self.encoding.blocked)
        self.message = signature.encode(step or spec.operation, Shared(**common, **shared), own)
        if len(self.message) > MAX_MESSAGE_BYTES:
            raise ValueError("b is too long a list for one call; split it")

    def result_bytes(self, agreed: Agreed) -> list[int] | None:
        size, problem = self.out_dtype.itemsize, agreed.task.problem
        sizes = [[math.prod(shape) * size for shape in own] for own in agreed.shapes]
        gathered = problem.whole.area * agreed.task.element_size * (problem.collective == "gather")
        if max(gathered, *map(sum, sizes)) < LARGE_BYTES:
            return None
        return ([] if self.outs else sizes[self.site.rank]) + [gathered] * self.spec.return_gathered


def _byte_span(layout: Layout) -> int:
    """From its first element to the end of its last."""
    shape, strides, dtype, *_ = layout
    last = sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    return (last + 1) * dtype.itemsize if math.prod(shape) else 0


def compare(messages: Messages) -> tuple[Shared, list[Own]]:
    shared, ranks = signature.compare(messages)
    return shared, [*map(Own._make, ranks)]


def agreed_variant(
    shared: Shared, ranks: Sequence[Own], output: str, leaves: Leaves | None
) -> Variant:
    """Of the kernel that the ranks plan for."""
    form = form_of(shared.dtype, any(rank.blocked for rank in ranks), shared.sparse)
    variant = Variant(shared.dtype, output, form=form)
    return (
        variant._replace(leaves=leaves.number, rounds_leaves=leaves.rounded) if leaves else variant
    )


def check_given(given: Given, results: Sequence[Shape], where: str = "") -> None:
    for name, index, shape in given:
        needed = results[index][-1:] if name.startswith(("bias", "rms")) else results[index]
        if shape != needed:
            raise ValueError(f"{where}{name} has shape {shape}, but must have shape {needed}")


def widths_of(spec: Spec, tensors: Sequence[torch.Tensor]) -> Sequence[int]:
    """The columns of each `b`, or with none, those of the first tensor."""
    if spec.sparse_shapes:
        return spec.sparse_shapes[1::2]
    return [b.shape[-1] for b in having("b", spec, tensors) or tensors[:1]]


def empty_results(
    spec: Spec, a: torch.Tensor, leading: Sequence[int], widths: Sequence[int]
) -> list[torch.Tensor]:
    if ACTIVATIONS[spec.activation].gated:
        widths = [widths[0]] * (3 if spec.return_preactivations else 1)
    dtype = spec.out_dtype or result_dtype(a.dtype)
    results = [a.new_empty((*leading, width), dtype=dtype) for width in widths]
    return [*results, empty_scale(results[0])] if is_fp8(dtype) else results
