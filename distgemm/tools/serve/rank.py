"""What a rank does: it holds its shards, and multiplies each batch that rank 0 announces."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from ...errors import DistGemmError
from ...functional import all_gather_gemm
from ...nn import ColumnParallelLinear
from ...nn.checkpoints import open_checkpoint, read_own_part
from ...runtime.group import Group, init
from .catalog import Model
from .link import IDLE, STOP, LinkToFront, Order
from .settings import Settings, StopSignals

_LONGEST_HEARTBEAT = 1.0


@torch.no_grad()
def run_rank(settings: Settings, models: Sequence[Model], address: str, stop: StopSignals) -> None:
    """Returns once the front, which listens at `address`, has finished its requests."""
    with contextlib.ExitStack() as stack:
        group = stack.enter_context(init(timeout=settings.timeout, device=settings.device))
        stop.install()
        front = None
        if group.rank == 0:
            heartbeat = min(settings.timeout / 4, _LONGEST_HEARTBEAT)
            front = stack.enter_context(LinkToFront(address, heartbeat, _describe(group)))
        shards = Shards(settings, models, group)
        for order in _orders(group, front, stop):
            try:
                shards.multiply(order, front.memory if front else None)
            except torch.OutOfMemoryError:
                raise DistGemmError(
                    f"rank {group.rank} ran out of memory at {models[order.model].name!r}: "
                    "use more ranks, or lower --max-batch-rows"
                ) from None
            group.synchronize()  # raises if the group failed, so no such result is reported
            if front:
                front.report_done()


def _describe(group: Group) -> str:
    ranks = "1 rank" if group.size == 1 else f"{group.size} ranks"
    return f"{ranks} with the {group.runtime.backend} backend"


def _orders(group: Group, front: LinkToFront | None, stop: StopSignals) -> Iterator[Order]:
    """Rank 0 passes each order on, and hears in return whether a rank has been told to stop.

    Without work it still does so at each heartbeat. So no wait lasts as long as the group's
    timeout, and a lost rank is noticed.
    """
    agreement = group.runtime.agreement
    while True:
        order = front.next_order() if front else IDLE
        messages = agreement.exchange(bytes([stop.received]) + order.pack(), "all_gather_gemm")
        order = Order.unpack(messages[0][1:])
        if order == STOP:
            return
        if front and any(message[0] for message in messages):
            front.ask_to_stop()
        if order != IDLE:
            yield order


class Shards:
    """This rank's part of each model. The front's warm-up is what makes it load them."""

    def __init__(self, settings: Settings, models: Sequence[Model], group: Group) -> None:
        self._settings, self._models, self._group = settings, models, group
        self._layers: dict[int, ColumnParallelLinear] = {}
        self._files = contextlib.ExitStack()
        self._stored = self._files.enter_context(open_checkpoint(settings.weights))

    def multiply(self, order: Order, memory: torch.Tensor | None) -> None:
        """Rank 0 has the batch in `memory`, and gets the result there."""
        model, group = self._models[order.model], self._group
        layer = self._layers.get(model.number) or self._load(model)
        # The padding is whatever the memory held. No row of a product depends on another.
        padded = self._settings.padded(order.rows)
        if memory is None:
            batch = torch.empty((0, model.in_features), dtype=model.dtype, device=group.device)
        else:
            batch = _matrix(memory, model.dtype, padded, model.in_features).to(group.device)
        result = layer(batch, sizes=[padded] + [0] * (group.size - 1))
        if group.size > 1:
            result = _gather_features(result, model.out_features, group)
        if memory is not None:
            _matrix(memory, model.dtype, order.rows, model.out_features).copy_(result[: order.rows])

    def _load(self, model: Model) -> ColumnParallelLinear:
        group = self._group
        layer = self._layers[model.number] = ColumnParallelLinear(
            model.in_features,
            model.out_features,
            bias=model.bias_dtype is not None,
            group=group,
            sequence_parallel=group.size > 1,  # rank 0 holds all the tokens
            device="meta",
        )
        for kind, placeholder in list(layer.named_parameters()):
            dtype = model.dtype if kind == "weight" else model.bias_dtype
            shard = torch.empty(placeholder.shape, dtype=dtype, device=group.device)
            read_own_part(shard, self._stored[f"{model.name}.{kind}"], layer.shardings[kind])
            layer.register_parameter(kind, nn.Parameter(shard, requires_grad=False))
        if len(self._layers) == len(self._models):
            self._stored.clear()
            self._files.close()
        return layer


def _gather_features(part: torch.Tensor, features: int, group: Group) -> torch.Tensor:
    """As a layer's `gather_output` does, but without its custom op, which takes seconds to load."""
    no_columns = part.new_empty((features, 0))
    whole: torch.Tensor = all_gather_gemm(
        part, no_columns, group, -1, schedule="sequential", return_gathered=True
    )[0]
    return whole


def _matrix(memory: torch.Tensor, dtype: torch.dtype, rows: int, columns: int) -> torch.Tensor:
    return memory.view(dtype).as_strided((rows, columns), (columns, 1))
