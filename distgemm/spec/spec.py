"""A call as a `Spec`, which holds no tensors, and a flat list of the tensors."""

import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict, TypeVar

import torch

from .activations import ACTIVATIONS
from .quantized import Quantized
from .sparse import SparseWeight

Shape = tuple[int, ...]
Tensors = torch.Tensor | Sequence[torch.Tensor]
Operand = torch.Tensor | Quantized
Weight = Operand | SparseWeight
Weights = Weight | Sequence[Weight]
Value = TypeVar("Value")

NO_WEIGHT = ...
_PLAIN_TENSORS = {torch.Tensor, torch.nn.Parameter}


class Keywords(TypedDict, total=False):
    """What every GEMM takes besides its operands."""

    bias: torch.Tensor | Sequence[torch.Tensor | None] | None
    c: torch.Tensor | None
    alpha: float
    beta: float | None
    activation: str | None
    out: Tensors | None
    out_dtype: torch.dtype | None
    out_scaling: str | None
    a_scale: torch.Tensor | None
    b_scale: Tensors | None
    amax: torch.Tensor | None
    invariant: bool | None


_KEYWORDS = frozenset(Keywords.__annotations__)


class Spec(NamedTuple):
    """The fields are mostly the public functions' keywords.

    `roles` names the tensors as an error would, such as "a,b[0],b[1],bias[1]". A call returns its
    results, then what it gathered or normalised, and then its amax.
    """

    operation: str
    roles: str = "a,b"
    alpha: float = 1.0
    beta: float | None = None
    activation: str | None = None
    out_dtype: torch.dtype | None = None
    return_preactivations: bool = False
    dim: int = 0
    sizes: Sequence[int] | None = None
    schedule: str = "auto"
    reduce_dtype: torch.dtype | None = None
    gather: str = "a"
    return_gathered: bool = False
    eps: float | None = None
    invariant: bool = False
    sparse_shapes: Sequence[int] | None = None  # K and N of each b, which are then blocks
    column_major: bool = False  # lays the result out like the transpose of a weight
    return_amax: bool = False
    differentiated: bool = False  # a backward pass will need the sizes that the ranks find
    sums_gradient: bool = False  # every rank uses the gathered tensor in a way of its own
    final_activation: str | None = None  # stays when `activation` is left for after the call


_GEMM = Spec("gemm")  # making it takes a twentieth of such a call


class Layout(NamedTuple):
    """All of a tensor that a call's checks and launches depend on."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device
    misalignment: int  # bytes past a multiple of 16


def having(role: str, spec: Spec, values: Sequence[Value]) -> list[Value]:
    """Of a value for each tensor, those of one argument."""
    names = spec.roles.split(",")
    return [values[i] for i in range(len(names)) if names[i].split("[")[0] == role]


def index_in(name: str) -> int:
    """1 for "bias[1]", and 0 for "bias"."""
    return int(name.partition("[")[2][:-1] or 0)


def describe(
    operation: str,
    a: Any,
    b: Any,
    keywords: Mapping[str, Any],
    options: dict[str, Any],
    others: Sequence[tuple[str, Any]] = (),
) -> tuple[Spec, list[torch.Tensor]]:
    """Checks the arguments' Python types, and leaves the rest to the operation.

    `options` and the tensors of `others` are the arguments that only some operations take.
    `options` is used up. An operation that multiplies nothing has a `b` of `NO_WEIGHT`.
    """
    if options:
        _normalise(options)
    if type(a) in _PLAIN_TENSORS and type(b) in _PLAIN_TENSORS and not (keywords or others):
        return Spec(operation, **options) if options or operation != "gemm" else _GEMM, [a, b]
    count = len(b) if isinstance(b, list | tuple) else 1
    if count == 0:
        raise ValueError("b is an empty list")
    named = [("x", a)] if b is NO_WEIGHT else [("a", a), *_weights(b, count, options)]
    results = count
    if (activation := keywords.get("activation")) is not None:
        check_choice("activation", activation, tuple(ACTIVATIONS))
        if ACTIVATIONS[activation].gated:
            results = 3 if options.get("return_preactivations") else 1
    for name, value in keywords.items():
        if name not in _KEYWORDS:
            raise TypeError(f"{operation}() got an unexpected keyword argument {name!r}")
        if name == "alpha" or (name == "beta" and value is not None):
            options[name] = _number(name, value)
        elif value is None:
            continue
        elif name == "invariant":
            options[name] = check_flag(name, value)
        elif name == "activation":
            options[name] = options["final_activation"] = value
        elif name == "out_dtype":
            options[name] = value
        elif name == "bias":
            named += [entry for entry in _entries(name, value, count) if entry[1] is not None]
        elif name == "out":
            named += _entries(name, value, results)
        elif name == "b_scale":  # counted only once `b` is known to take scales
            named += _entries(name, value, len(value) if isinstance(value, list | tuple) else 1)
        else:
            named.append((name, value))
    named += others
    for name, value in named:
        if type(value) not in _PLAIN_TENSORS:
            _check_tensor(name, value)
    roles = ",".join([name for name, _ in named])
    return Spec(operation, roles, **options), [value for _, value in named]


def _normalise(options: dict[str, Any]) -> None:
    """Equal values must mean the same, because a spec is a cache's key."""
    if type(dim := options.get("dim", 0)) is not int:
        raise ValueError(f"dim must index a dimension, but is {dim!r}")
    if (sizes := options.get("sizes")) is not None and not torch.compiler.is_compiling():
        options["sizes"] = as_sizes(sizes)
    if "eps" in options:
        options["eps"] = _number("eps", options["eps"])


def _weights(b: Any, count: int, options: dict[str, Any]) -> list[tuple[str, Any]]:
    named = _entries("b", b, count)
    sparse = [isinstance(weight, SparseWeight) for _, weight in named]
    if not any(sparse):
        return named
    if not all(sparse):
        name = named[sparse.index(not sparse[0])][0]
        raise TypeError(f"{name} and b[0] must have one dtype, and both be sparse or dense")
    options["sparse_shapes"] = tuple([extent for _, weight in named for extent in weight.shape])
    return [(name, weight.blocks.detach()) for name, weight in named]


def _entries(name: str, value: Any, count: int) -> list[tuple[str, Any]]:
    """An argument that has an entry for each `b`, or for each result."""
    if not isinstance(value, list | tuple):
        if count != 1:
            raise ValueError(f"{name} must be a list of {count}, like b")
        return [(name, value)]
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries, but needs {count}")
    return [(f"{name}[{index}]", entry) for index, entry in enumerate(value)]


def _check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if torch.compiler.is_compiling():
        return
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"{name} must be a plain tensor, not a {type(value).__name__}")


def _number(name: str, value: object) -> float:
    if type(value) is not float and not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number, not {type(value).__name__}")
    return float(value)


def check_flag(name: str, value: object) -> bool:
    if type(value) is not bool:
        raise TypeError(f"{name} must be True or False, not {value!r:.200}")
    return value


def as_sizes(sizes: Any) -> Shape:
    try:
        return tuple(map(operator.index, sizes))
    except TypeError:
        raise TypeError(f"sizes must be a sequence of integers, not {sizes!r:.200}") from None


def check_sizes(sizes: Any, ranks: int) -> Shape | None:
    if sizes is None:
        return None
    if len(checked := as_sizes(sizes)) != ranks or min(checked) < 0:
        raise ValueError(f"sizes must be {ranks} non-negative integers, not {list(checked)}")
    return checked


def check_dim(dim: object, ndim: int, of: str) -> int:
    if type(dim) is not int or not -ndim <= dim < ndim:
        raise ValueError(f"dim must index the {ndim} dimensions of {of}, but is {dim!r}")
    return dim % ndim


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
