"""Layers for a model that is written to be tensor-parallel."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import nn
from torch.distributed.tensor import Placement, Replicate, Shard

from .. import functional
from ..runtime.group import Group, check_group
from ..spec.activations import GATED
from ..spec.epilogue import activate
from ..spec.spec import check_choice
from .forward import Layout, Sizes, can_share_input, install, keywords_for, linear, multiply
from .parameters import Loader, local, own_part, shell, wrap

Device = torch.device | str | int | None


def allocate(
    shape: Sequence[int],
    placement: Placement,
    group: Group,
    device: Device,
    dtype: torch.dtype | None,
) -> nn.Parameter:
    whole = torch.empty(shape, dtype=dtype, device="meta")
    like = shell(whole, group.mesh, [placement])
    return nn.Parameter(
        wrap(torch.empty(own_part(whole, like).shape, dtype=dtype, device=device), like)
    )


class ParallelModule(nn.Module):
    _layout: Layout

    @property
    def group(self) -> Group:
        return self._layout.group

    def _copy(
        self, wholes: Mapping[str, torch.Tensor], device: Device, dtype: torch.dtype | None
    ) -> None:
        """Replaces the named parameters by copies of this rank's parts."""
        for name, whole in wholes.items():
            like: Any = self.get_parameter(name)
            part = own_part(whole.detach(), like).to(
                device=device, dtype=dtype, copy=True, memory_format=torch.contiguous_format
            )
            owner, _, attribute = name.rpartition(".")
            parameter = nn.Parameter(wrap(part, like), whole.requires_grad)
            self.get_submodule(owner).register_parameter(attribute, parameter)


class _ParallelLinear(ParallelModule):
    """Stands for one `nn.Linear`, or for several that share their input.

    For several, `weight` and `bias` are lists.
    """

    weight: Any
    bias: Any
    forward = linear

    def __init__(
        self,
        in_features: int,
        out_features: int | Sequence[int],
        bias: bool,
        layout: Layout,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self._is_list = isinstance(out_features, list | tuple)
        self._widths: list[Any] = list(out_features) if self._is_list else [out_features]  # type: ignore[arg-type]
        sizes = [in_features, *self._widths]
        if len(sizes) < 2 or not all(isinstance(size, int) and size >= 0 for size in sizes):
            raise ValueError(
                "in_features and out_features must be non-negative integers, "
                f"not {in_features!r} and {out_features!r}"
            )
        install(self, layout)

        def parameters(placement: Placement, *inner: int) -> Any:
            shapes = [(width, *inner) for width in self._widths]
            entries = [allocate(shape, placement, self.group, device, dtype) for shape in shapes]
            if not self._is_list:
                return entries[0]
            listed = nn.ParameterList(entries)
            Loader.attach(listed, self.group)
            return listed

        self.weight = parameters(Shard(0 if layout.is_column else 1), in_features)
        if bias:
            self.bias = parameters(Shard(0) if layout.is_column else Replicate())
        else:
            self.register_parameter("bias", None)
        self.reset_parameters()

    def _named(self, index: int, source: nn.Linear) -> dict[str, torch.Tensor]:
        """The parameters of a whole Linear, under their names here."""
        suffix = f".{index}" if self._is_list else ""
        kinds = ["weight"] if self.bias is None else ["weight", "bias"]
        return {kind + suffix: getattr(source, kind) for kind in kinds}

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws each whole weight as `nn.Linear` does, so the number of ranks does not matter."""
        like, group = next(self.parameters()), self.group
        for index, width in enumerate(self._widths):
            has_bias = self.bias is not None
            drawn = nn.Linear(self.in_features, width, has_bias, like.device, like.dtype)
            for name, whole in self._named(index, drawn).items():
                parameter: Any = self.get_parameter(name)
                if parameter.placements[-1].is_replicate() and not whole.is_meta:
                    # The seeds may differ.
                    whole = functional.all_gather(whole[None].to(group.device), group)[0]
                local(parameter).copy_(own_part(whole, parameter))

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
        options |= {"bias": first.bias is not None, "group": group, "device": "meta"}
        out_features = widths if isinstance(linear, Sequence) else widths[0]
        layer = cls(first.in_features, out_features, **options)
        for index, entry in enumerate(linears):
            layer._copy(layer._named(index, entry), device, dtype)
        return layer.train(first.training)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, ranks={self.group.size}, "
            f"sequence_parallel={self._layout.sequence_dim is not None}"
        )


def _layout(group: Group, is_column: bool, divides: bool, dim: int, whole_features: bool) -> Layout:
    check_group(group)
    if not isinstance(dim, int) or dim == -1:
        raise ValueError(f"sequence_dim must be a leading dimension, not {dim!r}")
    return Layout(group, group.mesh, is_column, dim if divides else None, whole_features)


class ColumnParallelLinear(_ParallelLinear):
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
        layout = _layout(group, True, sequence_parallel, sequence_dim, gather_output)
        super().__init__(in_features, out_features, bias, layout, device, dtype)


class RowParallelLinear(_ParallelLinear):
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
        layout = _layout(group, False, sequence_parallel, sequence_dim, split_input)
        super().__init__(in_features, out_features, bias, layout, device, dtype)


class GatedMLP(nn.Module):
    """`down_proj(silu(gate_proj(x)) * up_proj(x))` or another gated `activation`, in two GEMMs.

    The input and the result are this rank's tokens with `sequence_parallel`, and otherwise the same
    on every rank.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        *,
        group: Group,
        sequence_parallel: bool = False,
        sequence_dim: int = -2,
        device: Device = None,
        dtype: torch.dtype | None = None,
        activation: str = "swiglu",
    ) -> None:
        super().__init__()
        check_choice("activation", activation, GATED)
        self.activation = activation
        options: dict[str, Any] = {
            "group": group,
            "sequence_parallel": sequence_parallel,
            "sequence_dim": sequence_dim,
            "device": device,
            "dtype": dtype,
        }
        self.gate_proj = ColumnParallelLinear(hidden_size, intermediate_size, bias, **options)
        self.up_proj = ColumnParallelLinear(hidden_size, intermediate_size, bias, **options)
        self.down_proj = RowParallelLinear(intermediate_size, hidden_size, bias, **options)

    @classmethod
    def from_linear(
        cls, gate: nn.Linear, up: nn.Linear, down: nn.Linear, *, group: Group, **options: Any
    ) -> Self:
        """Copies this rank's shards of three Linears that are the same on every rank."""
        activation = options.pop("activation", "swiglu")
        projections = (
            ColumnParallelLinear.from_linear(gate, group=group, **options),
            ColumnParallelLinear.from_linear(up, group=group, **options),
            RowParallelLinear.from_linear(down, group=group, **options),
        )
        if gate.weight.shape != up.weight.shape or down.in_features != up.out_features:
            raise ValueError(f"{gate}, {up} and {down} do not fit together as gate, up and down")
        mlp = cls(
            gate.in_features, gate.out_features, group=group, device="meta", activation=activation
        )
        mlp.gate_proj, mlp.up_proj, mlp.down_proj = projections
        return mlp.train(gate.training)

    def forward(self, x: torch.Tensor, sizes: Sizes = None) -> torch.Tensor:
        """`sizes` is every rank's number of tokens, if they are not divided by `group.split`."""
        gate, up = self.gate_proj, self.up_proj
        if can_share_input(gate) and can_share_input(up):
            keywords = keywords_for(self.down_proj, gate, x)
            hidden = multiply([gate, up], x, sizes, activation=self.activation, **keywords)
        else:
            hidden = activate(self.activation, gate(x, sizes)) * up(x, sizes)
        result: torch.Tensor = self.down_proj(hidden, sizes)
        return result
