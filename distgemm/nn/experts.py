"""The experts of Mixtral and its relatives, sliced over the ranks or dealt out whole."""

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard

from ..functional import mixture_of_experts
from ..ops.expert_mlps import Experts
from ..runtime.group import Group, check_group, refuse_invariance
from ..spec.activations import GATED
from ..spec.leaves import EXPERTS_VARY
from ..spec.spec import check_choice
from .forward import Layout, install, marked
from .fp8 import INPUT_SCALINGS
from .fp8_weight import Fp8Weight
from .graph import Kind
from .layers import Device, ParallelModule, allocate
from .parameters import local, own_spans


def own_matrices(module: Any) -> tuple[list[torch.Tensor], dict[str, Any]]:
    """This rank's weights as `[experts, out, in]`, and the fields of `Experts` for FP8 ones."""
    weights = [getattr(module, name) for name in module._matrices]
    if not isinstance(weights[0], Fp8Weight):
        is_transposed = getattr(module, "is_transposed", False)
        return [local(weight).mT if is_transposed else local(weight) for weight in weights], {}
    encoding = {
        "scales": [weight.b_scale for weight in weights],
        "input_scaling": INPUT_SCALINGS[weights[0].scaling],
    }
    return [weight.b.mT for weight in weights], encoding


class MixtureOfExperts(ParallelModule):
    """For each token, a weighted sum of gated MLPs. The input and result are this rank's tokens.

    With `shard="features"` every rank holds a slice of each expert's intermediate features, and
    `slabs` fixes how many parts the tokens are pipelined in. With `shard="experts"` it holds whole
    experts, and a token travels only to the ranks that it chose.
    """

    _matrices = "gate_proj", "up_proj", "down_proj"

    gate_proj: nn.Parameter
    up_proj: nn.Parameter
    down_proj: nn.Parameter
    gate_proj_bias: nn.Parameter | None
    up_proj_bias: nn.Parameter | None
    down_proj_bias: nn.Parameter | None

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        *,
        group: Group,
        shard: str = "features",
        activation: str = "swiglu",
        bias: bool = False,
        slabs: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_group(group)
        refuse_invariance(group, EXPERTS_VARY)
        super().__init__()
        inward = num_experts, intermediate_size, hidden_size
        if not all(isinstance(size, int) and size > 0 for size in inward):
            raise ValueError(
                "hidden_size, intermediate_size and num_experts must be positive integers, "
                f"not {hidden_size!r}, {intermediate_size!r} and {num_experts!r}"
            )
        check_choice("shard", shard, ("features", "experts"))
        check_choice("activation", activation, GATED)
        if slabs is not None and not (isinstance(slabs, int) and slabs > 0):
            raise ValueError(f"slabs must be a positive integer or None, not {slabs!r}")
        if slabs is not None and (shard, activation, bool(bias)) != ("features", "swiglu", False):
            raise ValueError("slabs needs shard='features', activation='swiglu' and no bias")
        self.num_experts, self.intermediate_size, self.hidden_size = inward
        self.shard, self.activation, self.slabs = shard, activation, slabs
        install(self, Layout(group, group.mesh, is_column=False, sequence_dim=0))
        shapes = inward, inward, (num_experts, hidden_size, intermediate_size)
        is_sliced = shard == "features"
        for name, shape, dim in zip(self._matrices, shapes, (1, 1, 2), strict=True):
            setattr(self, name, allocate(shape, Shard(dim * is_sliced), group, device, dtype))
        for name, shape in zip(self._matrices, shapes, strict=True):
            own = allocate(shape[:2], Shard(int(is_sliced)), group, device, dtype) if bias else None
            self.register_parameter(f"{name}_bias", own)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws each expert's gate, up and down as `nn.Linear` does, whatever the ranks."""
        has_bias = self.down_proj_bias is not None
        spans = {
            name: [own_spans(parameter, dim)[0] for dim in range(parameter.dim())]  # type: ignore[arg-type]
            for name, parameter in self.named_parameters()
        }
        for expert in range(self.num_experts):
            for name in self._matrices:
                weight = getattr(self, name)
                _, rows, columns = weight.shape
                linear = nn.Linear(columns, rows, has_bias, weight.device, weight.dtype)
                for key, drawn in zip((name, f"{name}_bias"), linear.parameters(), strict=False):
                    experts, *within = spans[key]
                    if expert in experts:
                        part = drawn[tuple(slice(span.start, span.stop) for span in within)]
                        local(getattr(self, key))[expert - experts.start].copy_(part)

    @classmethod
    def from_weights(
        cls,
        gate: torch.Tensor,
        up: torch.Tensor,
        down: torch.Tensor,
        *,
        group: Group,
        biases: Sequence[torch.Tensor] | None = None,
        **options: Any,
    ) -> Self:
        """Copies this rank's shards of whole weights, each a stack of the experts' Linear ones.

        `biases` are those of gate, up and down, stacked likewise.
        """
        if gate.dim() != 3 or up.shape != gate.shape or down.shape != gate.mT.shape:
            raise ValueError(
                "gate and up must be [experts, intermediate, hidden] and down [experts, hidden, "
                f"intermediate], not {tuple(gate.shape)}, {tuple(up.shape)} and {tuple(down.shape)}"
            )
        wholes = dict(zip(cls._matrices, (gate, up, down), strict=True))
        if biases is not None:
            needed = [tuple(weight.shape[:2]) for weight in wholes.values()]
            if (given := [tuple(bias.shape) for bias in biases]) != needed:
                raise ValueError(f"biases must have the shapes {needed}, not {given}")
            wholes |= {f"{name}_bias": b for name, b in zip(cls._matrices, biases, strict=True)}
        device, dtype = options.pop("device", None), options.pop("dtype", None)
        count, intermediate_size, hidden_size = gate.shape
        layer = cls(
            *(hidden_size, intermediate_size, count),
            group=group,
            bias=biases is not None,
            device="meta",
            **options,
        )
        layer._copy(wholes, device, dtype)
        return layer

    def own(self) -> Experts:
        """This rank's experts, or its slices of them."""
        (*inward, down), encoding = own_matrices(self)
        group, total = self.group, self.num_experts
        first = sum(group.split(total)[: group.rank]) if self.shard == "experts" else 0
        experts = Experts(inward, down, self.activation, total, first, **encoding)
        if self.down_proj_bias is None:
            return experts
        *biases, down_bias = (local(getattr(self, f"{name}_bias")) for name in self._matrices)
        if self.shard == "features":  # each rank adds its own columns of it to the sum
            widths = group.split(self.hidden_size)
            down_bias = F.pad(down_bias, (sum(widths[: group.rank]), sum(widths[group.rank + 1 :])))
        return experts._replace(inward_biases=biases, down_bias=down_bias)

    def forward(
        self,
        x: torch.Tensor,
        expert_indices: torch.Tensor,
        expert_weights: torch.Tensor,
        sizes: Sequence[int] | None = None,
    ) -> torch.Tensor:
        """`x` is `[tokens, hidden]` and the routing `[tokens, top_k]`.

        A token with an index that is no expert's gets a result of NaN. `sizes` is every rank's
        number of tokens. Sliced experts need it if they are not divided by `group.split`.
        """
        result = mixture_of_experts(
            *(x, expert_indices, expert_weights, self.own(), self.group),
            sizes=sizes,
            slabs=self.slabs,
            whole=self.shard == "experts",
        )
        return marked(result, self._layout, Kind.PART, Kind.PART, x, expert_weights)  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        return (
            f"hidden_size={self.hidden_size}, intermediate_size={self.intermediate_size}, "
            f"num_experts={self.num_experts}, ranks={self.group.size}, shard={self.shard!r}, "
            f"activation={self.activation!r}, bias={self.down_proj_bias is not None}"
        )
