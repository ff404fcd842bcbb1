"""Ranks that find each other through torch.distributed's key-value store.

The store, unlike a collective, shows who has not come, and needs neither a GPU nor a backend.
"""

import contextlib
import os
import secrets
import struct
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from .environment import Placement
from .polling import PollingWorld, attempts
from .world import LaunchError, RanksAbsent

_RECORD_HEADER = struct.Struct("<II")  # rank, payload length

# Kept for the life of the process: rank 0's may be the server that the others still read.
_launcher_stores: dict[tuple[str, int], Store] = {}


class TorchWorld(PollingWorld):
    """Ranks that share `store`. `process_group` is the group that they came from, if any."""

    def __init__(
        self,
        store: Store,
        *,
        rank: int,
        size: int,
        job_rank: int,
        job_size: int,
        process_group: dist.ProcessGroup | None,
        timeout: float,
    ) -> None:
        self.launcher = "torch"
        self.rank, self.size, self.job_rank = rank, size, job_rank
        self.process_group = process_group
        name = _agree_on_name(PrefixStore("distgemm/naming", store), rank, size, timeout)
        self.store: Store = PrefixStore(f"distgemm/{name}", store)
        self._round = 0
        self._call_roll(job_size, timeout)

    def _gather(self, payload: bytes, timeout: float) -> dict[int, bytes]:
        self._round += 1
        key = str(self._round)
        with _naming_a_lost_store():
            _append(self.store, key, self.rank, payload)
            for _ in attempts(timeout):
                arrived = _parse_records(self.store.get(key))
                if len(arrived) == self.size:
                    if self.rank == 0:
                        # Everyone has written to this round, so nobody still reads the last.
                        self.store.delete_key(str(self._round - 1))
                    break
        return arrived


def _agree_on_name(store: Store, rank: int, size: int, timeout: float) -> str:
    """A name that no earlier world has had, the same on every rank.

    torchrun's store outlives a restart, and its hosts count restarts differently. So each rank
    posts a random token, and trusts only the replies to that token, which cannot be left over.
    """
    own, posts = secrets.token_hex(8), [f"post/{peer}" for peer in range(size)]
    answered = {b""}
    with _naming_a_lost_store():
        for key in (own, *posts):
            store.append(key, b"")  # type: ignore[attr-defined]  # reading a missing key blocks
        store.set(posts[rank], own)
        for _ in attempts(timeout):
            # In this order, because a rank that has replied has posted, and needs our reply too.
            replies = _parse_records(store.get(own))
            for token in set(store.multi_get(posts)) - answered:
                _append(store, token.decode(), rank, own.encode())
                answered.add(token)
            if len(replies) == size:
                return replies[0].decode()
    raise RanksAbsent(set(range(size)) - replies.keys() - {rank}, timeout)


@contextlib.contextmanager
def _naming_a_lost_store() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise LaunchError(
            f"lost torch.distributed's store, whose host has probably exited: {error}"
        ) from error


def from_process_group(group: dist.ProcessGroup | None, timeout: float) -> TorchWorld:
    """The ranks of `group`, or of the default group if that is None."""
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"process_group must be a torch ProcessGroup of this rank, not {group!r}")
    # Sibling groups from one split can share a name, and so a store prefix.
    store = PrefixStore(str(dist.get_global_rank(group, 0)), group.get_group_store())
    return TorchWorld(
        store,
        rank=group.rank(),
        size=group.size(),
        job_rank=dist.get_rank(),
        job_size=dist.get_world_size(),
        process_group=group,
        timeout=timeout,
    )


def from_launcher(place: Placement, timeout: float) -> TorchWorld:
    """The ranks that torchrun started. The program may still initialise torch.distributed."""
    address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT", "")
    if not address or not port.isdigit():
        raise LaunchError(
            f"RANK and WORLD_SIZE are set, so MASTER_ADDR ({address!r}) and MASTER_PORT "
            f"({port!r}) must say where the ranks meet"
        )
    serve = place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return TorchWorld(
        _launcher_store(address, int(port), serve, timeout),
        rank=place.rank,
        size=place.size,
        job_rank=place.rank,
        job_size=place.size,
        process_group=None,
        timeout=timeout,
    )


def _launcher_store(address: str, port: int, serve: bool, timeout: float) -> Store:
    if (address, port) not in _launcher_stores:
        try:
            _launcher_stores[address, port] = TCPStore(
                address,
                port,
                is_master=serve,
                timeout=store_timeout(timeout),
                wait_for_workers=False,
                multi_tenant=True,
            )
        except dist.DistError as error:
            raise LaunchError(
                f"cannot meet the other ranks at {address}:{port}: {error}"
            ) from error
    return _launcher_stores[address, port]


def store_timeout(seconds: float) -> timedelta:
    """`seconds` in a range that torch takes: it reads zero as no deadline, and has no infinity."""
    return timedelta(seconds=min(max(seconds, 1.0), 1e6))


def _append(store: Store, key: str, rank: int, payload: bytes) -> None:
    record = _RECORD_HEADER.pack(rank, len(payload)) + payload
    store.append(key, record)  # type: ignore[attr-defined]


def _parse_records(data: bytes) -> dict[int, bytes]:
    records = {}
    offset = 0
    while offset < len(data):
        rank, length = _RECORD_HEADER.unpack_from(data, offset)
        start = offset + _RECORD_HEADER.size
        offset = start + length
        records[rank] = data[start:offset]
    return records
