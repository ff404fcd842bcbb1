"""Passes file descriptors between the ranks of one host."""

import contextlib
import os
import secrets
import socket
import struct
import time
from collections.abc import Container

from .world import LaunchError, RanksAbsent, World

_SENDER = struct.Struct("<I")
_CREDENTIALS = struct.Struct("iII")  # struct ucred: pid, uid, gid


def share_descriptor(
    world: World, descriptor: int | None, timeout: float, among: Container[int] | None = None
) -> list[int | None]:
    """Give every rank its own duplicate of every rank's descriptor. All ranks must call.

    The result is in rank order, with None for a rank that offered none. The caller closes the
    duplicates, and keeps the descriptor that it passed. On several hosts, each rank names the
    others of its own as `among`, and deals only with them.
    """
    deadline = time.monotonic() + timeout
    received: dict[int, int] = {}
    try:
        if descriptor is not None:
            received[world.rank] = os.dup(descriptor)
        with socket.socket(socket.AF_UNIX) as listener:
            # The leading zero makes the address abstract: it is no file, and ends with the socket.
            address = b"\0distgemm-" + secrets.token_hex(16).encode()
            listener.bind(address)
            # With room to queue every peer, all ranks can send before any of them accepts.
            listener.listen(world.size)
            notices = world.exchange(bytes([descriptor is not None]) + address, timeout)
            peers = [
                p for p in range(world.size) if p != world.rank and (among is None or p in among)
            ]
            senders = {peer for peer in peers if notices[peer][0]}
            try:
                for peer in peers:
                    if descriptor is not None:
                        _send(descriptor, world.rank, peer, notices[peer][1:], deadline)
                while senders - received.keys():
                    _receive(listener, senders, received, deadline)
            except TimeoutError:
                raise RanksAbsent(senders - received.keys(), timeout) from None
    except BaseException:
        for duplicate in received.values():
            os.close(duplicate)
        raise
    return [received.get(rank) for rank in range(world.size)]


def _send(descriptor: int, rank: int, peer: int, address: bytes, deadline: float) -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_time_left(deadline))
        try:
            connection.connect(address)
            if not is_same_user(connection):
                raise LaunchError(f"rank {peer} runs as another user, so it gets no descriptor")
            socket.send_fds(connection, [_SENDER.pack(rank)], [descriptor])
        except OSError as error:
            raise LaunchError(
                f"cannot pass a descriptor to rank {peer} ({error}): "
                "it has exited, or is on another host or in another network namespace"
            ) from error


def _receive(
    listener: socket.socket, senders: set[int], received: dict[int, int], deadline: float
) -> None:
    """Take one connection, and add its descriptor to `received` if it is one that we await."""
    listener.settimeout(_time_left(deadline))
    connection, _ = listener.accept()
    with connection, contextlib.ExitStack() as unwanted:
        # Abstract sockets have no permissions: any process on the host can connect.
        if not is_same_user(connection):
            return
        connection.settimeout(_time_left(deadline))
        message, descriptors, flags, _ = socket.recv_fds(connection, _SENDER.size, 1)
        for descriptor in descriptors:
            unwanted.callback(os.close, descriptor)
        if flags & socket.MSG_CTRUNC:
            raise LaunchError("cannot receive a descriptor: too many files are open (ulimit -n)")
        if len(message) == _SENDER.size and len(descriptors) == 1:
            (sender,) = _SENDER.unpack(message)
            if sender in senders and sender not in received:
                os.set_inheritable(descriptors[0], False)
                received[sender] = descriptors[0]
                unwanted.pop_all()


def is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    uid: int = _CREDENTIALS.unpack(credentials)[1]
    return uid == os.geteuid()


def _time_left(deadline: float) -> float:
    # Sockets read zero as "do not block", and take no infinity.
    return min(max(deadline - time.monotonic(), 1e-3), 1e6)
