"""Moves bodies to and from clients, within limits of size and time."""

import asyncio
import sys
import zlib
from http import HTTPStatus

from aiohttp import web

from .protocol import Refusal, quoted, too_large

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


async def receive(request: web.BaseRequest, limit: int, seconds: float) -> bytes:
    """The body, decompressed."""
    if (request.content_length or 0) > limit:
        raise too_large("the body", limit)
    stream = request.content
    try:
        # A small body has usually come with its headers, and needs no timer.
        body = (
            stream.read_nowait() if stream.is_eof() else await _await_body(request, limit, seconds)
        )
    except TimeoutError:
        message = f"the body must arrive within {seconds:g} s"
        raise Refusal(message, HTTPStatus.REQUEST_TIMEOUT) from None
    except (web.RequestPayloadError, OSError):
        raise Refusal("the body is cut short, or its chunks are malformed") from None
    if len(body) > limit:
        raise too_large("the body", limit)
    encoding = request.headers.get("Content-Encoding", "identity").lower()
    if encoding == "identity":
        return body
    return await asyncio.to_thread(_decompress, body, encoding, limit)


async def _await_body(request: web.BaseRequest, limit: int, seconds: float) -> bytes:
    """Stops once it has more than `limit` bytes."""
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    body = bytearray()
    async with asyncio.timeout(seconds):
        while len(body) <= limit and (chunk := await request.content.readany()):
            body += chunk
    return bytes(body)


def _decompress(body: bytes, encoding: str, limit: int) -> bytes:
    """Not left to aiohttp, of which only recent releases bound what they inflate."""
    if encoding not in _WINDOW_BITS:
        message = f"Content-Encoding must be gzip or deflate, not {quoted(encoding)}"
        raise Refusal(message, HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
    inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        plain = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise Refusal(f"the body must be valid {encoding} data: {error}") from None
    if len(plain) > limit:
        raise too_large("the decompressed body", limit)
    if not inflater.eof or inflater.unused_data:
        raise Refusal(f"the body must be one whole {encoding} stream")
    return plain


async def deliver(request: web.BaseRequest, response: web.Response, seconds: float) -> None:
    """Returns once the kernel has all of the response, or the client is gone."""
    if (transport := request.transport) is None:
        return
    try:
        # Most responses go at once, and need no timer. So first write without waiting.
        transport.set_write_buffer_limits(sys.maxsize)
        await response.prepare(request)
        await response.write_eof()
        if transport.get_write_buffer_size():
            transport.set_write_buffer_limits(0)
            async with asyncio.timeout(seconds):
                await request.writer.drain()
    except OSError:  # of which TimeoutError is one
        transport.abort()
