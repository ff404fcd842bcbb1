"""The gradient of a gated activation, `function(gate) * up`."""

import torch

from ..spec.activations import ACTIVATIONS
from ..spec.epilogue import activate


def backward(
    activation: str, grad: torch.Tensor, gate: torch.Tensor, up: torch.Tensor
) -> torch.Tensor:
    """The gradients of `gate` and `up` side by side, in one contiguous `[..., 2 * width]`.

    The three tensors have one shape and dtype. `grad` may have any strides.
    """
    joined = gate.new_empty((*gate.shape[:-1], 2 * gate.shape[-1]))
    if gate.is_cuda:
        from ..cuda import gating

        if gating.suits(grad, gate, up):
            gating.backward(activation, grad, gate, up, joined)
            return joined
    return backward_by_torch(activation, grad, gate, up, joined)


def backward_by_torch(
    activation: str, grad: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, joined: torch.Tensor
) -> torch.Tensor:
    of_gate, of_up = joined.tensor_split(2, -1)
    function = ACTIVATIONS[activation].function
    derive = getattr(torch.ops.aten, f"{function.name}_backward")
    derive(grad * up, gate, **function.options, grad_input=of_gate)
    torch.mul(activate(activation, gate), grad, out=of_up)
    return joined


def differentiable_backward(
    activation: str, grad: torch.Tensor, gate: torch.Tensor, up: torch.Tensor
) -> torch.Tensor:
    gate = gate if gate.requires_grad else gate.detach().requires_grad_()
    activated = activate(activation, gate)
    (of_gate,) = torch.autograd.grad(activated, gate, grad * up, create_graph=True)
    return torch.cat([of_gate, activated * grad], -1)
