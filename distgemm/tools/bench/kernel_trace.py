"""Traces a call on a GPU: kernels and copies by torch's profiler, tiles and waits by the GEMM."""

import collections
import ctypes
import functools
import json
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from cuda.bindings import driver as cu

from ...cuda.arguments import Span
from ...cuda.driver import Device, Kernel, check, load_module
from ...cuda.jit import cached_cubin
from ...errors import DistGemmError
from ...gemms.hopper import launch
from ...gemms.hopper.config import KernelConfig
from ...runtime.group import Group
from ...schedules.program import Program
from .timeline import Event, Timeline, share_of_whole

SPANS = 1 << 18
_MULTIPLYING, _WRITING, _SENDING, _AWAITING_CHUNK, _AWAITING_SENDER = range(5)
_GPU_CATEGORIES = {"kernel": "kernel", "gpu_memcpy": "chunk", "gpu_memset": "kernel"}
_REPLAYS = 3


def trace_on_gpu(group: Group, call: Callable[[], object]) -> Timeline:
    """The last of a few replays of a graph, which is how the benchmark runs it."""
    transport, load_kernel, module = group.runtime.transport, launch.load_kernel, None

    @functools.cache
    def load_traced(device: Device, config: KernelConfig) -> tuple[Kernel, int]:
        """A fused kernel is replaced by one that logs what it does."""
        nonlocal module
        kernel, resident = load_kernel(device, config)
        if config.variant.role != "local":
            module = load_module(cached_cubin(config.recipe(SPANS)))
            kernel = Kernel(module, "distgemm_gemm", config.threads, config.shared_bytes)
        return kernel, resident

    with (
        mock.patch.object(launch, "load_kernel", load_traced),
        mock.patch.object(transport, "open", wraps=transport.open) as opened,
    ):
        call()
        group.synchronize()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            call()  # which is bound anew
        finally:
            graph.capture_end()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        group.runtime.agreement.confirm(None)  # the profiler takes long to start
        for _ in range(_REPLAYS):
            graph.replay()
        group.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "profile.json")
        profiler.export_chrome_trace(str(path))
        profile = json.loads(path.read_text())
    if module:
        return merge(profile, _read_spans(module), opened.call_args.args[0])
    assert group.last_plan is not None
    return without_a_log(profile, group.last_plan.executor)


def _read_spans(module: Any) -> Iterable[Span]:
    address, size = check(cu.cuModuleGetGlobal(module, b"distgemm_spans"))
    spans = (Span * SPANS)()
    check(cu.cuMemcpyDtoH(ctypes.addressof(spans), address, size))
    return spans


def without_a_log(profile: dict[str, Any], executor: str) -> Timeline:
    """Only a launch for each region waits in kernels of their own, which the profiler can time."""
    events = _last_call(profile)
    return Timeline(events, share_of_whole(events, "wait") if executor == "stepwise" else None)


def merge(profile: dict[str, Any], log: Iterable[Span], program: Program) -> Timeline:
    events, spans = _last_call(profile), [span for span in log if span.end]
    if not spans:  # this rank has no tiles
        return Timeline(events, None)
    # Tiles overwrite those of the call before, and waits do not.
    first = min(span.start for span in spans if span.kind == _MULTIPLYING)
    spans = [span for span in spans if span.end >= first]
    # The two clocks meet at the kernel's end. Its start is no use, as it may be launched early.
    kernel_end = max(event.end for event in events if event.name == "distgemm_gemm")
    shift = kernel_end - max(span.end for span in spans)
    for span in sorted(spans, key=lambda span: (span.block, span.warp, span.start)):
        events.append(Event(*_describe(span, program), span.start + shift, span.end + shift))
    return Timeline(events, _waiting_share(spans))


def _last_call(profile: dict[str, Any]) -> list[Event]:
    events = []
    for entry in profile["traceEvents"]:
        if category := _GPU_CATEGORIES.get(entry.get("cat")):
            name, details = entry["name"], entry["args"]
            start = profile.get("baseTimeNanoseconds", 0) + round(entry["ts"] * 1e3)
            events.append(
                Event(
                    f"stream {details['stream']}",
                    "wait" if name == "distgemm_wait" else category,
                    f"{name}, {details['bytes']:,} bytes" if "bytes" in details else name,
                    start,
                    start + round(entry["dur"] * 1e3),
                )
            )
    if not events:
        raise DistGemmError("torch's profiler saw no kernel; is another profiler attached?")
    events.sort(key=lambda event: event.start)
    beginnings = [index for index, event in enumerate(events) if event.name == "distgemm_begin"]
    # A low-latency round has no such kernel.
    return _side_by_side(events[max(beginnings, default=-len(events) // _REPLAYS) :])


def _side_by_side(events: Sequence[Event]) -> list[Event]:
    """A kernel may start before the last one ends, and a track cannot show that."""
    ends: dict[str, int] = {}
    placed = []
    for event in events:
        track = event.track
        while ends.get(track, 0) > event.start:
            track += "'"
        ends[track] = event.end
        placed.append(event._replace(track=track))
    return placed


def _describe(span: Span, program: Program) -> tuple[str, str, str]:
    """Its track, category and name."""
    role = {0: "loader", 1: "sender"}.get(span.warp, f"consumer {span.warp // 4 - 1}")
    track = f"block {span.block} {role}"
    if span.kind == _AWAITING_CHUNK:
        return track, "wait", f"wait for {program.arrivals[span.first].box} from rank {span.second}"
    if span.kind == _AWAITING_SENDER:
        return track, "wait", "wait for the sender"
    verb = {_MULTIPLYING: "multiply", _WRITING: "write", _SENDING: "send"}[span.kind]
    return track, "tile", f"{verb} tile ({span.first}, {span.second})"


def _waiting_share(spans: Sequence[Span]) -> float:
    """Of all blocks' time. Two consumers of a block may wait at once, which counts once."""
    blocks = collections.defaultdict(list)
    for span in sorted(spans, key=lambda span: span.start):
        blocks[span.block].append(span)
    waited = lived = 0
    for own in blocks.values():
        reached = own[0].start
        lived += max(span.end for span in own) - reached
        for span in own:
            if span.kind in (_AWAITING_CHUNK, _AWAITING_SENDER):
                waited += max(0, span.end - max(span.start, reached))
                reached = max(reached, span.end)
    return waited / lived
