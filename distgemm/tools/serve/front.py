"""The life of the process that speaks HTTP, from the ranks' start to the last response."""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import socket
import sys
from collections.abc import Iterator, Sequence

import torch
from aiohttp import web
from aiohttp.http import HttpProcessingError

from ...errors import DistGemmError
from . import access
from .batching import Batcher, memory_needed
from .catalog import Model
from .endpoints import Endpoints
from .link import LinkToRanks, RanksLost, open_listener
from .metrics import Metrics
from .protocol import Refusal
from .settings import STOP_SIGNALS, Settings, StopSignals

_CLOSING_SECONDS = 1.0  # for connections that have no accepted request


@contextlib.contextmanager
def front_process(settings: Settings, models: Sequence[Model]) -> Iterator[tuple[str, StopSignals]]:
    """Forks the front, so call it before CUDA or MPI starts. Yields the address of its link.

    From now on this process passes its stop signals to the front.
    """
    token = access.read_token(settings.token_file)
    clients = access.listen(settings.host, settings.port, token)
    ranks, address = open_listener()
    with clients, ranks:
        front = _Front(settings, models, token, clients, ranks)
        process = multiprocessing.get_context("fork").Process(target=front.run, name="front")
        process.start()
    stop = StopSignals(process.terminate)
    stop.install()
    try:
        yield address, stop
    except BaseException:
        process.terminate()  # the ranks may have failed before they met it
        raise
    finally:
        process.join()
    if process.exitcode:
        raise DistGemmError(f"the HTTP process ended with status {process.exitcode}")


class _Front:
    def __init__(
        self,
        settings: Settings,
        models: Sequence[Model],
        token: access.Token | None,
        clients: socket.socket,
        ranks: socket.socket,
    ) -> None:
        self._settings, self._models, self._token = settings, models, token
        self._clients, self._ranks = clients, ranks
        self._failure: BaseException | None = None

    def run(self) -> None:
        os.setsid()  # launchers kill a rank's whole process group
        torch.set_num_threads(1)
        logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
        asyncio.run(self._serve())
        if isinstance(self._failure, RanksLost):
            sys.stderr.write(f"distgemm: stopped serving: {self._failure}\n")
            sys.exit(1)
        if self._failure is not None:
            raise self._failure

    async def _serve(self) -> None:
        settings, models = self._settings, self._models
        self._stopping = asyncio.Event()
        self._stop_with_parent_or_signal()
        self._link = LinkToRanks(self._ranks, memory_needed(settings, models))
        metrics = Metrics(settings.batch_sizes())
        self._batcher = Batcher(settings, self._link, metrics)
        self._endpoints = Endpoints(settings, models, self._token, self._batcher, metrics)

        server = web.Server(
            self._endpoints.handle,
            access_log=None,
            auto_decompress=False,
            keepalive_timeout=settings.client_timeout,  # which lasts until the headers are whole
        )
        runner = web.ServerRunner(server, shutdown_timeout=_CLOSING_SECONDS)
        await runner.setup()
        site = web.SockSite(runner, self._clients, backlog=access.BACKLOG)
        await site.start()
        work = self._link.attend(self._stopping.set), self._load_and_batch(site.name)
        self._tasks = [asyncio.create_task(each) for each in work]
        for task in self._tasks:
            task.add_done_callback(self._fail)

        await self._stopping.wait()
        self._endpoints.closed = self._endpoints.closed or "the server is stopping"
        await site.stop()
        # aiohttp's own shutdown would drop the rest of a body that is still arriving.
        await self._endpoints.finish_accepted()
        self._cancel_tasks()
        await runner.cleanup()

    def _stop_with_parent_or_signal(self) -> None:
        loop, parent = asyncio.get_running_loop(), multiprocessing.parent_process()
        assert parent is not None

        def orphaned() -> None:
            loop.remove_reader(parent.sentinel)
            self._stopping.set()

        loop.add_reader(parent.sentinel, orphaned)
        for number in STOP_SIGNALS:
            loop.add_signal_handler(number, self._stopping.set)

    async def _load_and_batch(self, url: str) -> None:
        ranks = await self._link.greeting()
        await self._batcher.warm_up(self._models)
        if not self._stopping.is_set():
            self._endpoints.closed = None
            models = "1 model" if len(self._models) == 1 else f"{len(self._models)} models"
            print(f"serving {models} on {ranks} at {url}", flush=True)
        await self._batcher.run()

    def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _fail(self, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            return
        self._failure = task.exception()
        reason = self._endpoints.closed = f"the server has failed: {self._failure}"
        self._cancel_tasks()
        self._batcher.fail(reason)
        self._endpoints.interrupt_uploads(reason)
        self._stopping.set()


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp would log a traceback for each client that it could not read, or that we cut off."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError | Refusal)
