"""Keeps attention heads whole when a plan divides their projections."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

_SIZES = "head_dim", "head_size", "attention_head_size"
_COUNTS = "num_heads", "num_attention_heads", "n_heads", "n_head"


class Projection(NamedTuple):
    name: str
    attention: Any
    heads: int
    head_size: int

    @property
    def has_shared_heads(self) -> bool:
        """Whether several query heads use each of these, so that several ranks can too."""
        is_keys_or_values = {"k_proj", "v_proj"} & set(self.name.split("."))
        return bool(is_keys_or_values) and hasattr(self.attention, "num_key_value_groups")

    def is_cut_by(self, ranks: int) -> bool:
        return self.heads % ranks != 0 and not (self.has_shared_heads and ranks % self.heads == 0)


def with_too_few_heads(
    model: nn.Module, is_column: Mapping[str, bool], ranks: int
) -> list[Projection]:
    """The key and value projections of which each rank needs one head. Raises if one would be cut.

    `is_column` names the Linears whose divided features the code around them sees.
    """
    projections = list(_projections(model, is_column))
    if cut := [projection for projection in projections if projection.is_cut_by(ranks)]:
        counts = range(1, max(projection.heads for projection in projections) + 1)
        working = [str(n) for n in counts if not any(p.is_cut_by(n) for p in projections)]
        worst = min(cut, key=lambda projection: projection.heads)
        raise ValueError(
            f"{ranks} ranks would cut an attention head of {worst.name}, which has {worst.heads}; "
            f"the rank counts that work are {', '.join(working)}"
        )
    return [projection for projection in projections if projection.heads % ranks]


def _projections(model: nn.Module, is_column: Mapping[str, bool]) -> Iterator[Projection]:
    blocks: dict[nn.Module, dict[str, int]] = collections.defaultdict(dict)
    for name, column in is_column.items():
        linear: Any = model.get_submodule(name)
        parent = name.removesuffix(".base_layer").partition(".lora_")[0].rpartition(".")[0]
        blocks[model.get_submodule(parent)][name] = (
            linear.out_features if column else linear.in_features
        )
    for attention, widths in blocks.items():
        output = next((width for name, width in widths.items() if not is_column[name]), 0)
        size = _head_size(attention, output)
        for name, width in widths.items():
            # A gate may have one feature a head, and latent attention has heads of several sizes.
            is_odd = width * size == output or hasattr(attention, "kv_b_proj")
            if size and width and width % size == 0 and not (is_odd and is_column[name]):
                yield Projection(name, attention, width // size, size)


def _head_size(attention: nn.Module, output_width: int) -> int:
    """Known from the attributes that attention modules customarily have, or else 0."""
    for name in _SIZES + _COUNTS:
        if isinstance(value := getattr(attention, name, None), int) and value > 0:
            return value if name in _SIZES else output_width // value
    return 0
