"""What a rank does: it holds its shards, and multiplies each batch that rank 0 announces."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from ...errors import DistGemmError
from ...functional import all_gather, all_gather_gemm, gemm
from ...nn.checkpoints import open_checkpoint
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
        self._layers: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self._files = contextlib.ExitStack()
        self._stored = self._files.enter_context(open_checkpoint(settings.weights))

    def multiply(self, order: Order, memory: torch.Tensor | None) -> None:
        """Rank 0 has the batch in `memory`, and gets the result there."""
        model, group = self._models[order.model], self._group
        weight, bias = self._layers.get(model.number) or self._load(model)
        # The padding is whatever the memory held. No row of a product depends on another.
        padded = self._settings.padded(order.rows)
        if memory is None:
            batch = torch.empty((0, model.in_features), dtype=model.dtype, device=group.device)
        else:
            batch = _matrix(memory, model.dtype, padded, model.in_features).to(group.device)
        if group.size == 1:
            result = gemm(batch, weight.T, bias=bias)
        else:
            sizes = [padded] + [0] * (group.size - 1)
            part = all_gather_gemm(batch, weight.T, group, sizes=sizes, bias=bias)
            result = all_gather(part, group, -1)
        if memory is not None:
            _matrix(memory, model.dtype, order.rows, model.out_features).copy_(result[: order.rows])

    def _load(self, model: Model) -> tuple[torch.Tensor, torch.Tensor | None]:
        weight = self._read(f"{model.name}.weight", model.dtype)
        bias = self._read(f"{model.name}.bias", model.bias_dtype) if model.bias_dtype else None
        self._layers[model.number] = weight, bias
        if len(self._layers) == len(self._models):
            self._stored.clear()
            self._files.close()
        return weight, bias

    def _read(self, key: str, dtype: torch.dtype) -> torch.Tensor:
        """This rank's output features. Only their pages of the file's mapping are read."""
        return self._group.shard(self._stored[key][...]).to(self._group.device, dtype, copy=True)


def _matrix(memory: torch.Tensor, dtype: torch.dtype, rows: int, columns: int) -> torch.Tensor:
    return memory.view(dtype).as_strided((rows, columns), (columns, 1))
