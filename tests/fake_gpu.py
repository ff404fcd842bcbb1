"""Stands in for the driver and NCCL, so that CPU ranks under MPI run the GPU transports' host code.

GPU memory is shared memory, and every stream runs its work as it is enqueued. A send waits for its
receive. So addresses, sizes and the order of steps are tested, but no kernel, stream or fence.
"""

import contextlib
import ctypes
import mmap
import os
import threading
import time
from types import SimpleNamespace
from unittest import mock

import torch
from cuda.bindings import driver as cu
from nccl.bindings import nccl

from distgemm.comm import device, peer, vmm
from distgemm.comm.transport import Transport
from distgemm.cuda import arguments, round_kernels
from distgemm.launch import launched_rank, launched_size
from distgemm.spec.epilogue import Epilogue

OK = cu.CUresult.CUDA_SUCCESS
_MAP_FIXED = 0x10
_TYPES = {
    int(nccl.DataType.Bfloat16): torch.bfloat16,
    int(nccl.DataType.Float16): torch.float16,
    int(nccl.DataType.Float32): torch.float32,
}
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]

own_memory = {}  # what this rank has created and mapped: whether it can be exported, by its range
_created = {}


def at(address, size):
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


def _reserve(size, address=None):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (_MAP_FIXED if address else 0)
    return OK, _libc.mmap(address, size, 0, flags, -1, 0)


def _create(size, properties, _):
    os.ftruncate(handle := os.memfd_create("gpu"), size)
    _created[handle] = bool(properties.requestedHandleTypes)
    return OK, handle


def _map(address, size, _, handle, flags):
    access = mmap.PROT_READ | mmap.PROT_WRITE
    assert _libc.mmap(address, size, access, mmap.MAP_SHARED | _MAP_FIXED, handle, 0) == address
    if handle in _created:
        own_memory.pop(span := range(address, address + size), None)  # the latest comes last
        own_memory[span] = _created.pop(handle)
    return (OK,)


def _copy_2d(copy, _):
    for row in range(copy.Height):
        target, source = int(copy.dstDevice), int(copy.srcDevice)
        ctypes.memmove(
            target + row * copy.dstPitch, source + row * copy.srcPitch, copy.WidthInBytes
        )
    return (OK,)


def _write(stream, address, value, flags):
    ctypes.c_uint32.from_address(int(address)).value = int(value)
    return (OK,)


def _write_all(stream, count, writes, flags):
    for write in writes:
        _write(stream, write.writeValue.address, write.writeValue.value, 0)
    return (OK,)


def _until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "a kernel waited in vain"
        time.sleep(1e-4)


def _await_value(stream, address, value, flags):
    _until(lambda: ctypes.c_uint32.from_address(address).value)
    return (OK,)


def _begin(fields):
    control = arguments.Control.from_address(fields.control)
    ctypes.memset(fields.control + device.flag_offset(0), 0, 4 * fields.words)
    control.round, control.plan = control.round + 1, fields.plan
    peers, parity = [p for p in range(control.size) if control.announcements[p]], control.round % 2
    for rank in peers:
        _write(0, control.announcements[rank] + 8 * parity, control.round, 0)
    _until(lambda: all(control.entered[2 * rank + parity] == control.round for rank in peers))


def _wait(fields):
    waits = (arguments.Wait * fields.count).from_address(fields.waits)
    flags = [fields.control + device.flag_offset(wait.flag) for wait in waits]
    _until(lambda: all(ctypes.c_uint32.from_address(flag).value for flag in flags))


def _finish(fields):
    _wait(fields.arrivals)
    control = arguments.Control.from_address(fields.arrivals.control)
    assert set(control.headers[2 : 4 * fields.nccl_ranks : 4]) <= {control.plan}


def _store(fields):
    ctypes.memmove(fields.result.data, fields.sum.first_source, 2 * fields.sum.columns)


def _kernel(run, kind):
    def function(address):
        run(kind.from_address(ctypes.c_void_p.from_address(address).value))
        return (OK,)

    return SimpleNamespace(
        function=function, device=0, configure=lambda *_, **__: SimpleNamespace()
    )


class Nccl:
    """It refuses memory that could be registered at one end of a transfer alone."""

    def __init__(self):
        self.posted, self.sent, self.peer_access = [], [0] * launched_size(), []
        self.exportable = {}  # by communicator

    def comm_init_rank_scalable(self, *_):
        from mpi4py import MPI

        self.peer_access.append(os.environ.get("NCCL_P2P_DISABLE") != "1")
        return MPI.COMM_WORLD.Dup()

    def _buffer(self, address, size, comm):
        for end in (address, address + size - 1):
            kinds = [kind for span, kind in own_memory.items() if end in span]
            assert kinds, "NCCL was given memory of torch's"
            assert self.exportable.setdefault(comm.py2f(), kinds[-1]) == kinds[-1]
        return at(address, size).numpy()

    def send(self, address, size, kind, rank, comm, stream):
        self.sent[rank] += size
        self.posted.append(comm.Issend(self._buffer(address, size, comm), rank, tag=size % 32749))

    def recv(self, address, size, kind, rank, comm, stream):
        self.posted.append(comm.Irecv(self._buffer(address, size, comm), rank, tag=size % 32749))

    def group_end(self):
        while self.posted:
            _until(self.posted.pop().Test)

    def _of_all(self, address, size, comm):
        parts = torch.empty(comm.size, size, dtype=torch.uint8)
        _until(comm.Iallgather(self._buffer(address, size, comm), parts.numpy()).Test)
        return parts

    def all_gather(self, source, target, size, kind, comm, stream):
        parts = self._of_all(source, size, comm)
        self._buffer(target, size * comm.size, comm)[:] = parts.flatten()

    def reduce_scatter(self, source, target, count, kind, _, comm, stream):
        dtype = _TYPES[kind]
        parts = self._of_all(source, comm.size * count * dtype.itemsize, comm).view(dtype)
        at(target, count * dtype.itemsize).view(dtype)[:] = parts.sum(0).view(-1, count)[comm.rank]

    def all_reduce(self, source, target, count, kind, _, comm, stream):
        size, dtype = count * _TYPES[kind].itemsize, _TYPES[kind]
        at(target, size).view(dtype)[:] = self._of_all(source, size, comm).view(dtype).sum(0)


def _add_layers(frame, round, buffer, output, epilogue):
    frame.call(Epilogue.apply_to_sum, epilogue, round.layers(buffer), output)


def _one_run(round, run, hops):
    run()
    return 1e-5


def install():
    """For the rest of the process. Each rank has a GPU of its own. Returns the fake NCCL."""
    nothing, library, recorded = contextlib.nullcontext, Nccl(), set()

    def succeed(*_):
        return OK, 0

    def await_event(stream, event, flags):
        assert event in recorded
        return (OK,)

    driver = dict.fromkeys(("cuMemSetAccess", "cuMemHostRegister", "cuMemHostUnregister"), succeed)
    driver |= dict.fromkeys(("cuMemsetD32Async", "cuMemAddressFree", "cuEventDestroy"), succeed)
    driver |= dict.fromkeys(("cuStreamIsCapturing", "cuThreadExchangeStreamCaptureMode"), succeed)
    driver |= {
        "cuGetErrorString": lambda _: (OK, b"refused"),
        "cuMemAddressReserve": lambda size, *_: _reserve(size),
        "cuMemUnmap": lambda address, size: _reserve(size, address),
        "cuMemCreate": _create,
        "cuMemMap": _map,
        "cuMemRelease": lambda handle: (OK, os.close(handle)),
        "cuMemExportToShareableHandle": lambda handle, *_: (OK, os.dup(handle)),
        "cuMemImportFromShareableHandle": lambda descriptor, _: (OK, os.dup(descriptor)),
        "cuMemHostGetDevicePointer": lambda address, _: (OK, address),
        "cuMemcpyAsync": lambda to, source, size, _: (OK, ctypes.memmove(to, source, size)),
        "cuMemcpy2DAsync": _copy_2d,
        "cuStreamWriteValue32": _write,
        "cuStreamWaitValue32": _await_value,
        "cuStreamBatchMemOp": _write_all,
        "cuEventCreate": lambda _: (OK, object()),
        "cuEventRecord": lambda event, _: (OK, recorded.add(event)),
        "cuStreamWaitEvent": await_event,
        "cuLaunchKernelEx": lambda _, function, address, extra: function(address),
    }
    calls = {name: getattr(library, name) for name in vars(Nccl) if not name.startswith("_")}
    calls |= dict.fromkeys(("get_version", "group_start", "comm_destroy", "comm_abort"), succeed)
    calls |= {"get_unique_id": lambda: b"id", "comm_get_async_error": lambda _: nccl.Result.Success}
    gpu = SimpleNamespace(index=0, sms=108, is_hopper=False, current=nothing, stream=lambda: 0)
    streams = SimpleNamespace(
        turn=threading.Lock(),
        last={None: 0},
        copies=1,
        network=2,
        follow=succeed,
        delay_uploads=succeed,
        using=nothing,
        upload=lambda content: torch.frombuffer(bytearray(content or b"\0"), dtype=torch.uint8),
        record=lambda enqueue: SimpleNamespace(replay=enqueue, destroy=succeed),
    )
    kernels = round_kernels.RoundKernels(
        _kernel(_begin, arguments.BeginArguments),
        _kernel(_wait, arguments.WaitArguments),
        _kernel(_store, arguments.AddArguments),
        _kernel(_finish, arguments.FinishArguments),
    )
    start, own = Transport.__init__, torch.device("cuda", launched_rank())

    def properties(index):
        sizes = {"multi_processor_count": gpu.sms, "total_memory": 1 << 32}
        return SimpleNamespace(uuid=f"gpu-{index}", major=8, minor=0, **sizes)

    for patch in (
        mock.patch.multiple(cu, **driver),
        mock.patch.multiple(nccl, **calls),
        mock.patch.multiple(
            torch.cuda,
            device_count=launched_size,
            get_device_properties=properties,
            can_device_access_peer=lambda *_: True,
            synchronize=succeed,
        ),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", return_value=0, create=True),
        mock.patch("distgemm.runtime.link._seconds_per_hop", _one_run),
        mock.patch.object(Transport, "__init__", lambda *a: start(*a[:2], torch.device("cpu"))),
        mock.patch.object(vmm.Window, "tensor", lambda window: at(window.base, window.mapped)),
        mock.patch.object(device, "get_streams", return_value=streams),
        mock.patch.object(device.DeviceRound, "_stage_by_kernel", return_value=False),
        mock.patch.multiple(
            peer.PeerTransport, inbox_bytes=0, _copies_run_beside_a_kernel=lambda _: True
        ),
        mock.patch.object(round_kernels, "load", return_value=kernels),
        mock.patch("distgemm.runtime.connect.get_device", return_value=gpu),
        mock.patch("distgemm.runtime.group.choose_device", return_value=own),
        mock.patch("distgemm.runtime.stepwise.add_layers", _add_layers),
        mock.patch("distgemm.runtime.pipeline.add_layers", _add_layers),
    ):
        patch.start()
    return library
