"""The experts of Mixtral and its relatives, each divided over all ranks."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import nn
from torch.distributed.tensor import Shard

from ..functional import mixture_of_experts
from ..runtime.group import Group, check_group
from .forward import Layout, install, marked
from .graph import Kind
from .layers import Device, ParallelModule, allocate
from .parameters import local


class MixtureOfExperts(ParallelModule):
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
        check_group(group)
        super().__init__()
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
        install(self, Layout(group, group.mesh, is_column=False, sequence_dim=0))
        outward = num_experts, hidden_size, intermediate_size
        self.gate_proj = allocate(inward, Shard(1), group, device, dtype)
        self.up_proj = allocate(inward, Shard(1), group, device, dtype)
        self.down_proj = allocate(outward, Shard(2), group, device, dtype)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws each expert's gate, up and down as `nn.Linear` does, whatever the ranks."""
        for expert in range(self.num_experts):
            for weight, dim in (self.gate_proj, 0), (self.up_proj, 0), (self.down_proj, 1):
                _, rows, columns = weight.shape
                whole = nn.Linear(columns, rows, False, weight.device, weight.dtype).weight
                local(weight)[expert].copy_(self.group.shard(whole, dim))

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
        layer._copy({"gate_proj": gate, "up_proj": up, "down_proj": down}, device, dtype)
        return layer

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
        experts = [local(weight) for weight in (self.gate_proj, self.up_proj, self.down_proj)]
        result = mixture_of_experts(
            x, expert_indices, expert_weights, experts, self.group, sizes=sizes, slabs=self.slabs
        )
        return marked(result, self._layout, Kind.PART, Kind.PART, x, expert_weights)  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        return (
            f"hidden_size={self.hidden_size}, intermediate_size={self.intermediate_size}, "
            f"num_experts={self.num_experts}, ranks={self.group.size}"
        )
