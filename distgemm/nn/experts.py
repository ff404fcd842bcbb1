"""The experts of Mixtral and its relatives, each divided over all ranks."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import nn

from ..functional import mixture_of_experts
from ..runtime.group import Group
from .linear import Device
from .sharded import ShardedModule, Sharding


class MixtureOfExperts(ShardedModule):
    """For each token, a weighted sum of gated MLPs. The input and result are this rank's tokens.

    Every rank holds a slice of each expert's intermediate features. `slabs` fixes how many parts
    the tokens are pipelined in, which otherwise follows from their number.
    """

    gate_proj: nn.Parameter
    up_proj: nn.Parameter
    down_proj: nn.Parameter

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        *,
        group: Group,
        slabs: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(group)
        inward = num_experts, intermediate_size, hidden_size
        if not all(isinstance(size, int) and size > 0 for size in inward):
            raise ValueError(
                "hidden_size, intermediate_size and num_experts must be positive integers, "
                f"not {hidden_size!r}, {intermediate_size!r} and {num_experts!r}"
            )
        if slabs is not None and not (isinstance(slabs, int) and slabs > 0):
            raise ValueError(f"slabs must be a positive integer or None, not {slabs!r}")
        self.num_experts, self.intermediate_size, self.hidden_size = inward
        self.slabs = slabs
        self.shardings = {
            "gate_proj": Sharding(group, inward, 1),
            "up_proj": Sharding(group, inward, 1),
            "down_proj": Sharding(group, (num_experts, hidden_size, intermediate_size), 2),
        }
        for name, (_, shape, dim) in self.shardings.items():
            local = group.shard(torch.empty(shape, device="meta"), dim).shape
            setattr(self, name, nn.Parameter(torch.empty(local, device=device, dtype=dtype)))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws each expert's gate, up and down as `nn.Linear` does, whatever the ranks."""
        for expert in range(self.num_experts):
            for name, (group, (_, rows, columns), dim) in self.shardings.items():
                own = self.get_parameter(name)[expert]
                whole = nn.Linear(columns, rows, False, own.device, own.dtype).weight
                own.copy_(group.shard(whole, dim - 1))

    @classmethod
    def from_weights(
        cls,
        gate: torch.Tensor,
        up: torch.Tensor,
        down: torch.Tensor,
        *,
        group: Group,
        **options: Any,
    ) -> Self:
        """Copies this rank's shards of whole weights, each a stack of the experts' Linear ones."""
        if gate.dim() != 3 or up.shape != gate.shape or down.shape != gate.mT.shape:
            raise ValueError(
                "gate and up must be [experts, intermediate, hidden] and down [experts, hidden, "
                f"intermediate], not {tuple(gate.shape)}, {tuple(up.shape)} and {tuple(down.shape)}"
            )
        device, dtype = options.pop("device", None), options.pop("dtype", None)
        count, intermediate_size, hidden_size = gate.shape
        layer = cls(hidden_size, intermediate_size, count, group=group, device="meta", **options)
        layer.load_state_dict({"gate_proj": gate, "up_proj": up, "down_proj": down}, assign=True)
        for parameter, whole in zip(layer.parameters(), (gate, up, down), strict=True):
            parameter.requires_grad_(whole.requires_grad)
        return layer.to(device=device, dtype=dtype)

    def forward(
        self,
        x: torch.Tensor,
        expert_indices: torch.Tensor,
        expert_weights: torch.Tensor,
        sizes: Sequence[int] | None = None,
    ) -> torch.Tensor:
        """`x` is `[tokens, hidden]` and the routing `[tokens, top_k]`.

        A token with an index that is no expert's gets a result of NaN. `sizes` is every rank's
        number of tokens, if they are not divided by `group.split`.
        """
        experts = self.gate_proj, self.up_proj, self.down_proj
        return mixture_of_experts(
            x, expert_indices, expert_weights, experts, self.group, sizes=sizes, slabs=self.slabs
        )

    def extra_repr(self) -> str:
        return (
            f"hidden_size={self.hidden_size}, intermediate_size={self.intermediate_size}, "
            f"num_experts={self.num_experts}, ranks={self.group.size}"
        )
