"""A prepared launch, with a stand-in for the driver."""

import ctypes
from types import SimpleNamespace
from unittest import mock

import torch
from cuda.bindings import driver as cu

from distgemm.cuda.driver import SUCCESS
from distgemm.cuda.launch import Launch


def test_it_follows_the_current_stream_also_when_configured_again():
    kernel = SimpleNamespace(function=None, device=0, configure=lambda _: cu.CUlaunchConfig())
    launch, streams, used = Launch((ctypes.c_uint64 * 1)()), [7, 7, 0, 7, 9], []

    def record(config, *_):
        used.append(int(config.hStream))
        return (SUCCESS,)

    with (
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", side_effect=streams, create=True),
        mock.patch.object(cu, "cuLaunchKernelEx", record),
    ):
        for is_configured in (True, True, False, False, False):
            (launch.configure(kernel, 1) if is_configured else launch)()
    assert used == streams
