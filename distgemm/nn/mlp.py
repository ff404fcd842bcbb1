"""The feed-forward block of Llama and its relatives."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import nn

from ..runtime.group import Group
from .linear import ColumnParallelLinear, Device, RowParallelLinear
from .packing import PacksWeights


class GatedMLP(PacksWeights):
    """`down_proj(silu(gate_proj(x)) * up_proj(x))`, in two GEMMs.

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
    ) -> None:
        super().__init__()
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
        self.pack()

    @classmethod
    def from_linear(
        cls, gate: nn.Linear, up: nn.Linear, down: nn.Linear, *, group: Group, **options: Any
    ) -> Self:
        """Copies this rank's shards of three Linears that are the same on every rank."""
        projections = (
            ColumnParallelLinear.from_linear(gate, group=group, **options),
            ColumnParallelLinear.from_linear(up, group=group, **options),
            RowParallelLinear.from_linear(down, group=group, **options),
        )
        if gate.weight.shape != up.weight.shape or down.in_features != up.out_features:
            raise ValueError(f"{gate}, {up} and {down} do not fit together as gate, up and down")
        mlp = cls(gate.in_features, gate.out_features, group=group, device="meta")
        mlp.gate_proj, mlp.up_proj, mlp.down_proj = projections
        mlp.pack()
        return mlp.train(gate.training)

    def weights(self) -> list[torch.Tensor]:
        return [self.gate_proj.weight, self.up_proj.weight]

    def forward(self, x: torch.Tensor, sizes: Sequence[int] | None = None) -> torch.Tensor:
        """`sizes` is every rank's number of tokens, if they are not divided by `group.split`."""
        gate, up = self.gate_proj, self.up_proj
        if gate.is_quantized or up.is_quantized:
            multiply, b = gate.multiply_quantized, self.weights()
        else:
            multiply, b = gate.multiply, [gate.weight.T, up.weight.T]
        hidden = multiply(x, b, [gate.bias, up.bias], sizes, activation="swiglu")
        result: torch.Tensor = self.down_proj(hidden, sizes)
        return result
