"""Which device `init` gives a rank, with torch's view of the GPUs mocked."""

from unittest import mock

import pytest
import torch

import distgemm as dg
from distgemm.runtime import placement


@pytest.fixture
def unusable_gpus(monkeypatch):
    monkeypatch.setattr(placement, "visible_gpus", lambda: ["GPU-a", "GPU-b"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    old = RuntimeError("The NVIDIA driver on your system is too old (found version 12080).")
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=old))


@pytest.mark.parametrize(
    ("cuda", "cause"), [(None, "built without CUDA"), ("13.0", "CUDA 13.0 .* driver .* too old")]
)
def test_gpus_that_torch_cannot_use_are_an_error(unusable_gpus, monkeypatch, cuda, cause):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(dg.DistGemmError, match=f"the driver shows 2 GPUs, but .*{cause}"):
        dg.init()


@pytest.mark.parametrize("request_", [{"device": "cpu"}, {"backend": "cpu"}], ids=str)
def test_the_cpu_can_be_asked_for(unusable_gpus, request_):
    with dg.init(**request_) as group:
        assert group.device.type == "cpu"


def test_nccl_needs_gpus():
    with pytest.raises(ValueError, match="transport 'nccl' needs GPUs"):
        dg.init(device="cpu", transport="nccl")


def gpus_taken(currents):
    """`currents` has each local rank's current GPU, out of 8."""
    said, taken = {}, {}
    for rank, current in [*currents.items()] * 2:  # the second time, all ranks have been heard
        world = mock.Mock(local_rank=rank)
        world.exchange = lambda word, _, rank=rank: said.update({rank: word}) or said.values()
        gpus = {"is_available": True, "is_initialized": True, "device_count": 8, "set_device": None}
        gpus = {name: mock.Mock(return_value=value) for name, value in gpus.items()}
        with (
            mock.patch.multiple(torch.cuda, current_device=mock.Mock(return_value=current), **gpus),
            mock.patch.object(placement, "_placed_before", False),
        ):
            placed = placement.program_places_ranks(world, 1)
            taken[rank] = placement.choose_device(None, None, None if placed else rank).index
    return taken


@pytest.mark.parametrize("ranks", [range(8), range(6, 8)])
def test_a_rank_that_chose_gpu_0_keeps_it(ranks):
    backwards = {rank: 7 - rank for rank in ranks}
    assert gpus_taken(backwards) == backwards


@pytest.mark.parametrize("currents", [{0: 0, 1: 0, 2: 0}, {0: 0, 1: 1, 2: 0}])
def test_ranks_that_chose_nothing_go_by_their_index(currents):
    assert gpus_taken(currents) == {0: 0, 1: 1, 2: 2}
