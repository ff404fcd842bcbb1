"""`distgemm serve`."""

from pathlib import Path
from typing import Annotated

import typer

from ...launch.gpus import visible_gpus
from ..bench.case import check_choice, parse_dtype
from ..serve.settings import TOKEN_VARIABLE, Settings
from . import cases as flags

_MOST_BATCH_ROWS = 1 << 16


def serve(
    weights: Annotated[
        Path, typer.Option(readable=False, help="A safetensors file, or a Hugging Face folder.")
    ],
    ranks: flags.Ranks = None,
    embeddings: Annotated[
        bool, typer.Option("--embeddings", help="Serve embedding tables too, as a tied head does.")
    ] = False,
    host: Annotated[str, typer.Option(help="Any but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes a free one.")] = 8000,
    token_file: Annotated[
        Path | None,
        typer.Option(readable=False, help=f"Holds the bearer token. Default: ${TOKEN_VARIABLE}."),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="bf16, fp16 or fp32. Default: each weight's own.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu or cuda. Default: cuda if there is a GPU.")
    ] = None,
    max_body_mib: Annotated[
        int, typer.Option(help="The largest request, decompressed, and the largest output.")
    ] = 64,
    max_queue: Annotated[int, typer.Option(help="The most requests in progress at once.")] = 256,
    max_batch_rows: Annotated[
        int, typer.Option(help="The most rows in one GEMM. A longer request takes several.")
    ] = 1024,
    client_timeout: Annotated[
        float, typer.Option(help="Seconds for a client to send a request, or to take a response.")
    ] = 60,
    timeout: Annotated[float, typer.Option(help="Seconds that a rank waits for another.")] = 300,
) -> None:
    """Hold sharded weights, and multiply by them for clients of the Open Inference Protocol."""
    flags.check_positive(max_body_mib=max_body_mib, max_queue=max_queue, timeout=timeout)
    flags.check_positive(max_batch_rows=max_batch_rows, client_timeout=client_timeout)
    if max_batch_rows > _MOST_BATCH_ROWS:
        raise ValueError(f"--max-batch-rows must be at most {_MOST_BATCH_ROWS}")
    if not 0 <= port <= 65535:
        raise ValueError(f"--port must be from 0 to 65535, not {port}")
    check_choice("--device", device, (None, "cpu", "cuda"))
    settings = Settings(
        weights=weights,
        embeddings=embeddings,
        dtype=None if dtype is None else parse_dtype(dtype),
        device=device,
        timeout=timeout,
        host=host,
        port=port,
        token_file=token_file,
        max_body_bytes=max_body_mib << 20,
        max_queue=max_queue,
        max_batch_rows=max_batch_rows,
        client_timeout=client_timeout,
    )
    ranks_to_start = _count_ranks_to_start(ranks, device)

    from ..serve import job

    job.run(settings, ranks_to_start)


def _count_ranks_to_start(ranks: int | None, device: str | None) -> int | None:
    """None if this process is a rank itself: the only one, or one of a launcher's."""
    if flags.check_ranks(ranks) is not None:
        return None
    gpus = 0 if device == "cpu" else len(visible_gpus())
    if device == "cuda" and not gpus:
        raise ValueError("--device cuda needs a CUDA GPU, and none is visible")
    count = ranks or gpus
    return count if count > 1 else None
