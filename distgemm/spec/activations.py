"""The activations, in the order of the kernels' enum. Needs no torch."""

from typing import NamedTuple


class Activation(NamedTuple):
    """A gated one takes `b=[gate, up]`, and gives `function(a @ gate) * (a @ up)`."""

    function: str  # in torch.nn.functional, or "" for none
    gated: bool = False
    derivative: str = ""  # of a gated one, in torch.ops.aten; autograd derives the others
    cost: float = 1  # of the kernel's epilogue, against a plain one


ACTIVATIONS: dict[str | None, Activation] = {
    None: Activation(""),
    "relu": Activation("relu"),
    "gelu": Activation("gelu", cost=2.4),
    "silu": Activation("silu", cost=1.8),
    "swiglu": Activation("silu", gated=True, derivative="silu_backward", cost=1.3),
}


def code_of(activation: str | None) -> int:
    return list(ACTIVATIONS).index(activation)
