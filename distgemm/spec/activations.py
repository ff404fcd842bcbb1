"""The table of activations. Needs no torch."""

from collections.abc import Mapping
from typing import NamedTuple


class Function(NamedTuple):
    name: str  # in torch.nn.functional, and before "_backward" in torch.ops.aten
    cost: float = 1  # of the kernel's epilogue, against a plain one
    options: Mapping[str, str] = {}
    squared: bool = False


class Activation(NamedTuple):
    """A gated one takes `b=[gate, up]`, and gives `function(a @ gate) * (a @ up)`."""

    function: Function
    gated: bool = False

    @property
    def cost(self) -> float:
        """A gate halves both the arithmetic and the stores."""
        return self.function.cost / 2 + 0.4 if self.gated else self.function.cost


# In the order of the kernels' enum.
_FUNCTIONS = _IDENTITY, _RELU, _GELU, _SILU, _GELU_TANH, _RELU2 = (
    Function(""),
    Function("relu"),
    Function("gelu", 2.4),
    Function("silu", 1.8),
    Function("gelu", 2, {"approximate": "tanh"}),
    Function("relu", squared=True),
)

ACTIVATIONS: dict[str | None, Activation] = {
    None: Activation(_IDENTITY),
    "relu": Activation(_RELU),
    "relu2": Activation(_RELU2),
    "gelu": Activation(_GELU),
    "gelu_tanh": Activation(_GELU_TANH),
    "silu": Activation(_SILU),
    "swiglu": Activation(_SILU, gated=True),
    "geglu": Activation(_GELU, gated=True),
    "geglu_tanh": Activation(_GELU_TANH, gated=True),
}
GATED = tuple(name for name, activation in ACTIVATIONS.items() if name and activation.gated)


def code_of(activation: str | None) -> int:
    """Of its function."""
    return _FUNCTIONS.index(ACTIVATIONS[activation].function)
