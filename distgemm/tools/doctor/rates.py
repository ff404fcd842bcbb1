"""Measures the rates that describe this machine to the cost model."""

import marshal
from collections.abc import Iterator
from pathlib import Path

import torch

from ...comm.topology import Topology
from ...functional import gemm
from ...runtime.group import Group
from .. import machine
from ..bench.timing import Effort, compare
from .report import Finding

_SIDE = 8192
_COPIED_BYTES = 1 << 29


def _rates_of_own_gpu(device: torch.device) -> tuple[float, float]:
    """Sustained FLOPs and bytes of memory a second."""
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        a, weight = torch.randn(2, _SIDE, _SIDE, dtype=torch.bfloat16, device=device)
        source, target = torch.zeros(2, _COPIED_BYTES, dtype=torch.uint8, device=device)
        multiplying = compare({"": lambda _: gemm(a, weight.T)}, device, Effort())[""]
        copying = compare({"": lambda _: target.copy_(source)}, device, Effort())[""]
    return 2 * _SIDE**3 / multiplying.seconds, 2 * _COPIED_BYTES / copying.seconds


def describe_machine(group: Group, topology: Topology, path: Path) -> Iterator[Finding]:
    if not topology.gpus or topology.shares_gpus or not topology.one_host:
        yield Finding(
            "FAILED",
            "--machine needs a GPU of its own for each rank, all on one host",
            "Run it there, or edit the sample description in docs/tools.md.",
        )
        return
    runtime = group.runtime
    everyone = runtime.agreement.exchange(marshal.dumps(_rates_of_own_gpu(group.device)))
    flops, bandwidth = map(min, zip(*map(marshal.loads, everyone), strict=True))
    description = machine.from_measurements(
        f"{group.size} x {torch.cuda.get_device_name(group.device)}",
        group.size,
        runtime.link if group.size > 1 else None,
        bf16_tflops=flops / 1e12,
        memory_bandwidth=bandwidth,
        sms=min(site.sms for site in topology.sites),
        backend=runtime.backend,
        memory=torch.cuda.get_device_properties(group.device).total_memory,
    )
    if group.rank == 0:
        machine.save(description, path)
    summary = f"{flops / 1e12:.0f} TFLOP/s and {bandwidth / 1e9:.0f} GB/s, saved in {path}"
    yield Finding("ok", summary)
