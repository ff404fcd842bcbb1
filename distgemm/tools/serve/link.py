"""Both ends of the link between the front and rank 0.

A batch lies in shared memory, where its result then replaces it. A Unix socket carries the order to
multiply it and the reply, and its closing tells either end that the other has gone.
"""

import asyncio
import contextlib
import mmap
import os
import secrets
import socket
import struct
from collections.abc import Callable
from typing import NamedTuple, Self

import torch

from ...errors import DistGemmError
from ...launch.descriptors import is_same_user

_ORDER = struct.Struct("<iI")
_DONE, _PLEASE_STOP, _FAILED = b"D", b"S", b"F"  # what a reply begins with, before any text
_LONGEST_REPLY = 1024


class Order(NamedTuple):
    """Multiply that many rows by the model with that number."""

    model: int
    rows: int

    def pack(self) -> bytes:
        return _ORDER.pack(*self)

    @classmethod
    def unpack(cls, message: bytes) -> Self:
        return cls(*_ORDER.unpack(message))


IDLE, STOP = Order(-1, 0), Order(-2, 0)


class RanksLost(DistGemmError):
    """The ranks have failed or exited."""


def open_listener() -> tuple[socket.socket, str]:
    """A socket for rank 0 to connect to, and its address, which is abstract: it is no file."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    address = f"distgemm-{secrets.token_hex(16)}"
    listener.bind("\0" + address)
    listener.listen()
    return listener, address


class LinkToRanks:
    """The front's end."""

    def __init__(self, listener: socket.socket, memory_bytes: int) -> None:
        self._listener = listener
        self._file = os.memfd_create("distgemm-batch")
        os.ftruncate(self._file, memory_bytes)
        self.memory = mmap.mmap(self._file, memory_bytes)
        self._replies: asyncio.Queue[str] = asyncio.Queue()

    async def attend(self, stop: Callable[[], None]) -> None:
        """Keeps the link open until cancelled. Calls `stop` if a rank asks for that."""
        loop = asyncio.get_running_loop()
        lost: asyncio.Future[str] = loop.create_future()
        with await self._accept() as self._connection:
            loop.add_reader(self._connection, self._take_reply, stop, lost)
            try:
                with contextlib.suppress(ConnectionError):  # the reader finds that out
                    socket.send_fds(self._connection, [IDLE.pack()], [self._file])
                raise RanksLost(await lost)
            finally:
                loop.remove_reader(self._connection)

    async def _accept(self) -> socket.socket:
        with self._listener as listener:
            listener.setblocking(False)
            while True:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                if is_same_user(connection):  # abstract sockets have no permissions
                    return connection
                connection.close()

    def _take_reply(self, stop: Callable[[], None], lost: asyncio.Future[str]) -> None:
        try:
            reply = self._connection.recv(_LONGEST_REPLY)
        except ConnectionError:
            reply = b""
        kind, text = reply[:1], reply[1:].decode(errors="replace")
        if kind == _DONE:
            self._replies.put_nowait(text)
        elif kind == _PLEASE_STOP:
            stop()
        elif not lost.done():
            lost.set_result(text or "a rank has exited")

    async def greeting(self) -> str:
        """Waits for the ranks to start, and returns their description."""
        return await self._replies.get()

    async def multiply(self, order: Order) -> None:
        """If the ranks are lost this never returns, and `attend` raises."""
        with contextlib.suppress(OSError):
            self._connection.send(order.pack())
        await self._replies.get()


class LinkToFront:
    """Rank 0's end. A front that has gone, or never came, orders `STOP`."""

    def __init__(self, address: str, heartbeat: float, greeting: str) -> None:
        self._connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        files: list[int] = []
        with contextlib.suppress(ConnectionError):
            self._connection.connect("\0" + address)
            if is_same_user(self._connection):
                _, files, _, _ = socket.recv_fds(self._connection, _ORDER.size, 1)
        if not files:
            self._connection.close()
            return
        self.memory = torch.frombuffer(mmap.mmap(files[0], 0), dtype=torch.uint8)
        os.close(files[0])
        self._connection.settimeout(heartbeat)
        self._reply(_DONE, greeting)

    def next_order(self) -> Order:
        """`IDLE` if none comes within the heartbeat."""
        try:
            message = self._connection.recv(_ORDER.size)
        except TimeoutError:
            return IDLE
        except OSError:
            return STOP
        return Order.unpack(message) if message else STOP

    def report_done(self) -> None:
        self._reply(_DONE)

    def ask_to_stop(self) -> None:
        self._reply(_PLEASE_STOP)

    def _reply(self, kind: bytes, text: str = "") -> None:
        with contextlib.suppress(OSError):
            self._connection.send((kind + text.encode(errors="replace"))[:_LONGEST_REPLY])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._reply(_FAILED, str(error))
        self._connection.close()
