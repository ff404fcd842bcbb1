"""Linear layers whose weight is divided over the ranks."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import nn

from .. import functional
from ..autograd import dispatch, replicas
from ..runtime.group import Group
from .fp8 import quantized_operands
from .packing import PacksWeights
from .sharded import ShardedModule, Sharding
from .tokens import check_sequence_dim

Device = torch.device | str | int | None


class ParallelLinear(ShardedModule):
    """Stands for one `nn.Linear`, or for several that share their input.

    For several, `weight` and `bias` are lists. `dim` is the weight's sharded dimension. Once
    `is_quantized`, each weight is an `Fp8Weight`.
    """

    weight: Any
    bias: Any
    is_quantized = False

    def __init__(
        self,
        group: Group,
        dim: int,
        in_features: int,
        out_features: int | Sequence[int],
        bias: bool,
        sequence_parallel: bool,
        sequence_dim: int,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(group)
        self.is_list = isinstance(out_features, list | tuple)
        self.widths: list[int] = list(out_features) if self.is_list else [out_features]  # type: ignore[arg-type,list-item]
        if not self.widths or not all(
            isinstance(size, int) and size >= 0 for size in (in_features, *self.widths)
        ):
            raise ValueError(
                "in_features and out_features must be non-negative integers, "
                f"not {in_features!r} and {out_features!r}"
            )
        if not isinstance(sequence_dim, int) or sequence_dim == -1:
            raise ValueError(f"sequence_dim must be a leading dimension, not {sequence_dim!r}")
        self.in_features, self.out_features = in_features, out_features
        self.sequence_parallel, self.sequence_dim = sequence_parallel, sequence_dim

        def allocate(kind: str, shapes: list[tuple[int, ...]]) -> Any:
            parameters = []
            for index, shape in enumerate(shapes):
                local = list(shape)
                if dim < len(shape):  # a row layer's bias is whole
                    self.shardings[self._name(kind, index)] = Sharding(group, shape, dim)
                    local[dim] = group.split(shape[dim])[group.rank]
                parameters.append(nn.Parameter(torch.empty(local, device=device, dtype=dtype)))
            return nn.ParameterList(parameters) if self.is_list else parameters[0]

        self.weight = allocate("weight", [(width, in_features) for width in self.widths])
        if bias:
            self.bias = allocate("bias", [(width,) for width in self.widths])
        else:
            self.register_parameter("bias", None)
        self.reset_parameters()

    def _name(self, kind: str, index: int) -> str:
        return f"{kind}.{index}" if self.is_list else kind

    def weights(self) -> list[Any]:
        return list(self.weight) if self.is_list else [self.weight]

    def _own_parts(self, index: int, linear: nn.Linear) -> Iterator[tuple[str, torch.Tensor]]:
        for kind in ("weight", "bias") if self.bias is not None else ("weight",):
            name, whole = self._name(kind, index), getattr(linear, kind)
            sharding = self.shardings.get(name)
            yield name, self.group.shard(whole, sharding.dim) if sharding else whole

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws each whole weight as `nn.Linear` does, so the number of ranks does not matter."""
        like = next(self.parameters())
        for index, width in enumerate(self.widths):
            has_bias = self.bias is not None
            linear = nn.Linear(self.in_features, width, has_bias, like.device, like.dtype)
            for name, part in self._own_parts(index, linear):
                if name not in self.shardings and not part.is_meta:  # the seeds may differ
                    part = replicas.stack_ranks(part.to(self.group.device), self.group)[0]
                self.get_parameter(name).copy_(part)

    @classmethod
    def from_linear(
        cls, linear: nn.Linear | Sequence[nn.Linear], *, group: Group, **options: Any
    ) -> Self:
        """Copies this rank's shard of a Linear that is the same on every rank, or of a list."""
        linears = list(linear) if isinstance(linear, Sequence) else [linear]
        if not linears or not all(isinstance(entry, nn.Linear) for entry in linears):
            raise TypeError(f"from_linear takes an nn.Linear or a list of them, not {linear!r}")
        first, widths = linears[0], [entry.out_features for entry in linears]
        if len({(entry.in_features, entry.bias is None) for entry in linears}) > 1:
            raise ValueError("the Linears must have the same in_features, and all a bias or none")
        device, dtype = options.pop("device", None), options.pop("dtype", None)
        layer = cls(
            in_features=first.in_features,
            out_features=widths if isinstance(linear, Sequence) else widths[0],
            bias=first.bias is not None,
            group=group,
            device="meta",
            **options,
        )
        for index, entry in enumerate(linears):
            for name, part in layer._own_parts(index, entry):
                copy = part.detach().to(
                    device=device, dtype=dtype, copy=True, memory_format=torch.contiguous_format
                )
                owner, _, attribute = name.rpartition(".")
                source = getattr(entry, owner or attribute)
                parameter = nn.Parameter(copy, source.requires_grad)
                layer.get_submodule(owner).register_parameter(attribute, parameter)
        if isinstance(layer, PacksWeights):
            layer.pack()
        return layer.train(first.training)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, ranks={self.group.size}, "
            f"sequence_parallel={self.sequence_parallel}"
        )


class ColumnParallelLinear(ParallelLinear, PacksWeights):
    """Takes whole features, and returns this rank's output features for every token.

    With `sequence_parallel` the input is this rank's tokens, and otherwise the same on every rank.
    A list of `out_features` shares one gather and returns a list. `gather_output` returns all the
    output features on every rank.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int | Sequence[int],
        bias: bool = True,
        *,
        group: Group,
        sequence_parallel: bool = False,
        sequence_dim: int = -2,
        gather_output: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sequence = sequence_parallel, sequence_dim
        super().__init__(group, 0, in_features, out_features, bias, *sequence, device, dtype)
        self.gather_output = gather_output
        self.pack()

    def forward(self, x: torch.Tensor, sizes: Sequence[int] | None = None) -> Any:
        """`sizes` is every rank's number of tokens, if they are not divided by `group.split`."""
        if self.is_quantized:
            weight = self.weights() if self.is_list else self.weight
            bias = list(self.bias) if self.is_list and self.bias is not None else self.bias
            result = self.multiply_quantized(x, weight, bias, sizes)
        elif self.is_list:
            b: Any = [weight.T for weight in self.weight]
            result = self.multiply(x, b, None if self.bias is None else list(self.bias), sizes)
        else:
            result = self.multiply(x, self.weight.T, self.bias, sizes)
        if not self.gather_output:
            return result
        parts = zip(result if self.is_list else [result], self.widths, strict=True)
        wholes = [replicas.gather(part, self.group, -1, width) for part, width in parts]
        return wholes if self.is_list else wholes[0]

    def multiply(
        self, x: torch.Tensor, b: Any, bias: Any, sizes: Sequence[int] | None, **keywords: Any
    ) -> Any:
        """Every token of an input to this layer, times `b`."""
        group, dim = self.group, self.sequence_dim
        if bias is not None:  # a call without keywords is the quickest
            keywords["bias"] = bias
        if self.sequence_parallel:
            check_sequence_dim(x, group, dim)
            if sizes is None and not torch.compiler.is_compiling():
                sizes = functional.split_sizes(x, group, dim)
            return functional.all_gather_gemm(x, b, group, dim, sizes=sizes, **keywords)
        if dispatch.is_needed(x, b, keywords):
            return dispatch.run("gemm", x, b, group, keywords, {})
        return functional.gemm(x, b, **keywords)

    def multiply_quantized(
        self, x: torch.Tensor, b: Any, bias: Any, sizes: Sequence[int] | None, **keywords: Any
    ) -> Any:
        """The same where `b` is an `Fp8Weight`, or a list. Each rank quantizes its own tokens."""
        peers = self.group if self.sequence_parallel or self.gather_output else None
        a, b, scaling = quantized_operands(x, b, peers)
        return self.multiply(a, b, bias, sizes, **scaling, **keywords)


class RowParallelLinear(ParallelLinear):
    """Takes this rank's input features for every token, and returns whole output features.

    With `sequence_parallel` the result is this rank's tokens, and otherwise the same on every rank.
    `split_input` takes all the input features, the same on every rank.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group: Group,
        sequence_parallel: bool = False,
        sequence_dim: int = -2,
        split_input: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if isinstance(out_features, list | tuple):
            raise TypeError("only a ColumnParallelLinear takes a list of out_features")
        sequence = sequence_parallel, sequence_dim
        super().__init__(group, 1, in_features, out_features, bias, *sequence, device, dtype)
        self.split_input = split_input

    def forward(self, x: torch.Tensor, sizes: Sequence[int] | None = None) -> torch.Tensor:
        """`sizes` is the number of tokens for each rank, by default `group.split`'s."""
        group, dim, bias = self.group, self.sequence_dim, self.bias
        if self.split_input:
            x = replicas.shard_features(x, group)
        if self.is_quantized:
            x, b, keywords = quantized_operands(x, self.weight, group)
        else:
            b, keywords = self.weight.T, {}
        if not self.sequence_parallel:
            return functional.gemm_all_reduce(x, b, group, bias=bias, **keywords)
        check_sequence_dim(x, group, dim)
        if bias is not None and bias.requires_grad and torch.is_grad_enabled():
            bias = replicas.with_summed_gradient(bias, group)
        return functional.gemm_reduce_scatter(x, b, group, dim, sizes=sizes, bias=bias, **keywords)
