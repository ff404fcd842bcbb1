"""Gives this process its part in the server."""

import gc
import importlib.util
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from ...launch import launched_rank
from ...launch.start import start_ranks
from .catalog import find_models, leaving_out
from .rank import run_rank
from .settings import Settings, StopSignals

_ADDRESS_VARIABLE = "DISTGEMM_FRONT_ADDRESS"


def run(settings: Settings, ranks_to_start: int | None) -> None:
    """With no ranks to start, this process is one. Exits with the ranks' status if they fail."""
    models, tables = find_models(settings.weights, settings.dtype, embeddings=settings.embeddings)
    gc.freeze()  # a collection that went through all of torch would stall every request
    rank = launched_rank()
    if rank is not None and (rank > 0 or _ADDRESS_VARIABLE in os.environ):
        run_rank(settings, models, os.environ.get(_ADDRESS_VARIABLE, ""), StopSignals())
        return

    for module in ("aiohttp", "anyio", "prometheus_client"):
        if importlib.util.find_spec(module) is None:
            raise ValueError(f"serve needs {module}: pip install 'distgemm[serve]'")
    from .front import front_process

    if tables:
        print(f"distgemm: {leaving_out(tables)}", file=sys.stderr)

    with front_process(settings, models) as (address, stop):
        if ranks_to_start is None:
            run_rank(settings, models, address, stop)
        elif status := _run_ranks(ranks_to_start, address, use_gpus=settings.device != "cpu"):
            sys.exit(status)


def _run_ranks(count: int, address: str, *, use_gpus: bool) -> int:
    # On the main thread start_ranks would pass SIGTERM to the launcher, which may kill the ranks
    # before they have finished. Instead the front stops them when it is done.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(
            start_ranks,
            count,
            ["-m", "distgemm", *sys.argv[1:]],
            environment={_ADDRESS_VARIABLE: address},
            use_gpus=use_gpus,
        ).result()
