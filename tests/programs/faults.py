"""Injects faults into CPU ranks that no launcher ends, and checks what the others make of them.

Usage: faults.py FAULT... The ranks are forks of this process, so that none has to import torch.
"""

import contextlib
import ctypes
import itertools
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch.distributed import TCPStore

import distgemm as dg
from distgemm.comm.host import HostRound, HostTransport
from distgemm.schedules import SCHEDULES
from tests.exact import Numbers, assert_exact, product, sharded_along_k
from tests.jobs import reported

FORK = multiprocessing.get_context("fork")
COUNT, AT_ONCE, LEEWAY, UNTOUCHED = 50, 10, 5, 99
OPERATIONS = {
    "gather": dg.all_gather_gemm,
    "scatter": dg.gemm_reduce_scatter,
    "all-reduce": dg.gemm_all_reduce,
}
MOMENTS = ("before", "agreed", "sending")
WAYS = (
    "kill",
    "stop",
    "stall",
    "late",
    "raise",
    "exit",
    "interrupt",
    "terminate",
    "terminate in C",
)


class Fault(NamedTuple):
    ranks: int
    culprit: int
    collective: str
    schedule: str
    moment: str
    way: str
    timeout: float = 2


def faults():
    yield Fault(4, 2, "gather", "auto", "before", "stall", timeout=5)
    # Rank 3 waits for rank 2, which is only the first victim.
    yield Fault(4, 1, "scatter", "ring", "agreed", "stop")
    dice = random.Random(0)
    calls = [(collective, name) for collective, names in SCHEDULES.items() for name in names]
    for call, (way, moment) in zip(
        itertools.cycle(calls), itertools.cycle(itertools.product(WAYS, MOMENTS))
    ):
        ranks = dice.randint(2, 4)
        yield Fault(ranks, dice.randrange(ranks), *call, moment, way)


FAULTS = {"-".join(map(str, fault[:-1])): fault for fault in itertools.islice(faults(), COUNT)}


def block_in_c():
    """Like a wait for the GPU: no Python handler runs meanwhile."""
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGTERM)).start()
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)


def strike(fault):
    def fail():
        raise KeyError

    {
        "kill": lambda: signal.raise_signal(signal.SIGKILL),
        "stop": lambda: signal.raise_signal(signal.SIGSTOP),
        "stall": signal.pause,
        "late": lambda: time.sleep(fault.timeout + 3),
        "raise": fail,
        "exit": sys.exit,
        "interrupt": lambda: signal.raise_signal(signal.SIGINT),
        "terminate": lambda: signal.raise_signal(signal.SIGTERM),
        "terminate in C": block_in_c,
    }[fault.way]()


def before(method, action, when=lambda round, *arguments: True):
    original = getattr(HostRound, method)

    def delayed(round, frame, *arguments):
        if when(round, *arguments):
            frame.call(action)
        original(round, frame, *arguments)

    setattr(HostRound, method, delayed)


def prepare_call(fault, group, warm):
    numbers = Numbers(group.device)
    if fault.collective == "gather":
        a, b = numbers(48, 32), numbers(32, 16)
        a, expected = group.shard(a), product(a, b)
    else:
        a, b, total = sharded_along_k(group, numbers, (48, 32), 16)
        expected = group.shard(total) if fault.collective == "scatter" else total
    out = torch.empty_like(expected)

    def call():
        out.fill_(UNTOUCHED)
        OPERATIONS[fault.collective](a, b, group, schedule=fault.schedule, out=out)
        assert_exact(out, expected)

    call()
    group.runtime.agreement.timeout = fault.timeout  # starting up may take longer
    warm.wait(60)  # or the fault could end a slower rank's first call
    return call, out


def act_as_culprit(fault, warm, drained):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    mock.patch.object(HostTransport, "drain", side_effect=drained.set).start()
    endings = KeyError, KeyboardInterrupt, SystemExit, dg.DistGemmError
    with pytest.raises(endings), dg.init(timeout=60) as group:  # noqa: PT012
        call, _ = prepare_call(fault, group, warm)
        group.runtime.forget()
        if fault.moment == "before":
            strike(fault)
        elif fault.moment == "agreed":
            before("begin", lambda: strike(fault))
        else:
            before("send", lambda: strike(fault), lambda r, _, c: c == r.program.departures[-1])
        call()
        call()


def act_as_victim(fault, warm):
    group = dg.init(timeout=60)
    call, out = prepare_call(fault, group, warm)
    if group.rank == (fault.culprit + 1) % fault.ranks:
        # It starts to wait late, so a rank that waits for it gives up first.
        before("wait", lambda: time.sleep(0.2), lambda _, chunks: any(c.travels for c in chunks))
    raised = fault.way in ("raise", "interrupt") or (fault.way, fault.moment) in [
        ("exit", "agreed"),
        ("exit", "sending"),
    ]
    start = time.monotonic()
    with pytest.raises(dg.DistGemmError if raised else dg.PeerTimeout) as caught:  # noqa: PT012
        call()  # which is right, if this rank needs nothing more from the culprit
        call()
    assert time.monotonic() - start < fault.timeout + LEEWAY
    caught.match(
        rf"^{OPERATIONS[fault.collective].__name__}: (.* for )?rank {fault.culprit}\b(?! w\w+d \d)"
    )
    assert ("SIGTERM" in str(caught.value)) == fault.way.startswith("terminate")
    assert out.isnan().all() or (out == UNTOUCHED).all()
    with mock.patch("time.sleep", side_effect=AssertionError("a later call waited")):
        for later in (call, group.synchronize):
            with pytest.raises(type(caught.value), match="can no longer be used"):
                later()
        group.close()


def run_rank(variables, fault, warm, drained):
    os.environ.update({name: str(value) for name, value in variables.items()})
    if variables["RANK"] == fault.culprit:
        act_as_culprit(fault, warm, drained)
    else:
        act_as_victim(fault, warm)


def start(fault, port):
    variables = {
        "WORLD_SIZE": fault.ranks,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    warm, drained = FORK.Barrier(fault.ranks), FORK.Event()
    ranks = [
        FORK.Process(
            target=run_rank, args=({**variables, "RANK": rank}, fault, warm, drained), daemon=True
        )
        for rank in range(fault.ranks)
    ]
    for rank in ranks:
        rank.start()
    return fault, ranks, drained, warm  # a dropped barrier's memory would go to the next job's


def finish(fault, ranks, drained, _warm):
    culprit = ranks.pop(fault.culprit)
    for victim in ranks:
        victim.join(90)
        assert victim.exitcode == 0, fault
    if fault.way in ("kill", "stop", "stall"):
        culprit.kill()
        return
    culprit.join(90)
    assert culprit.exitcode == (-signal.SIGTERM if "terminate" in fault.way else 0), fault
    assert drained.is_set(), fault


def serve_stores(pipe):
    stores = [TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) for _ in FAULTS]
    pipe.send([store.port for store in stores])
    signal.pause()


def main():
    torch.set_num_threads(1)
    ours, theirs = FORK.Pipe()
    FORK.Process(target=serve_stores, args=(theirs,), daemon=True).start()
    ports, running = ours.recv(), []
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: [child.kill() for child in FORK.active_children()])
        names = sys.argv[1:]
        for index, name in enumerate(names):
            for ahead in range(len(running), min(index + AT_ONCE, len(names))):
                running.append(start(FAULTS[names[ahead]], ports[ahead]))
            with reported(name):
                finish(*running[index])


if __name__ == "__main__":
    main()
