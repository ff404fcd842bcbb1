"""What the runtime needs from an operation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..spec.frame import Frame
from ..spec.matrices import Matrices
from ..spec.signature import Messages
from ..spec.spec import Layout, Shape, Spec
from .task import Task


class Site(NamedTuple):
    """Where a call runs. Without a group there is no `device`, and the first tensor sets it."""

    device: torch.device | None
    rank: int
    ranks: int
    sms: int | None
    capturing: bool
    backend: str | None


class Agreed(NamedTuple):
    """What follows from all ranks' signatures. Every rank derives the same."""

    task: Task
    sms: int
    shapes: Sequence[Sequence[Shape]]  # of each rank's results
    sizes: Sequence[int] = ()  # of the shards that are gathered


class Call(ABC):
    """A spec and its tensors' layouts, checked as far as one rank can on its own.

    Making one raises TypeError or ValueError, naming the argument.
    """

    device: torch.device
    dtype: str  # of what is multiplied
    frame: Frame  # with the steps that prepare its operands
    message: bytes  # its signature, if it has a group
    writes: Sequence[int] = ()  # the slots of the caller's tensors that it writes

    def __init__(self, spec: Spec, layouts: Sequence[Layout], site: Site) -> None:
        self.spec, self.site = spec, site
        self.bound: dict[tuple[bool, ...], Any] = {}  # without a group, by `aliased`

    @abstractmethod
    def aliased(self, tensors: Sequence[torch.Tensor]) -> tuple[bool, ...]:
        """For each tensor that it writes, whether that overlaps an input."""

    def resolve(self, messages: Messages) -> Agreed:
        """Raises on every rank or on none."""
        raise NotImplementedError

    @abstractmethod
    def result_bytes(self, agreed: Agreed) -> list[int] | None:
        """What this rank allocates, or None if no rank's results are large."""

    @abstractmethod
    def bind(
        self,
        frame: Frame,
        agreed: Agreed | None,
        aliased: tuple[bool, ...],
        execute: Callable[[Matrices], None],
    ) -> list[torch.Tensor]:
        """Presents its tensors to `execute` as matrices. Returns its results' placeholders."""
