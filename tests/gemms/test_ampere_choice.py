"""The Ampere kernel runs if it is named or has been timed faster, and at no other time."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import distgemm as dg
from distgemm.gemms import families
from distgemm.gemms.ampere import launch
from distgemm.gemms.ampere.config import TILINGS
from distgemm.gemms.hopper import tuning
from distgemm.gemms.hopper.choice import Shape
from distgemm.gemms.hopper.config import Variant
from distgemm.runtime import planner, verdicts
from distgemm.runtime.runtime import Runtime
from distgemm.runtime.task import Setting
from distgemm.schedules import SCHEDULES
from distgemm.schedules.cost import NVLINK
from distgemm.spec.epilogue import IDENTITY
from distgemm.spec.frame import EagerFrame
from distgemm.spec.matrices import Matrices
from distgemm.tools.bench.timing import Timing
from distgemm.tools.doctor import backends
from tests.commands import output_of
from tests.exact import Numbers, assert_exact, product
from tests.runtime.test_planner import task

LACKED = [
    Variant("float32"),
    Variant("float8_e4m3fn", form="scaled"),
    Variant(form="sparse"),
    Variant(grouping="rows"),
    Variant(leaves=8),
]


@pytest.fixture(autouse=True)
def own_files(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTGEMM_TUNING_FILE", str(tmp_path / "tuning.json"))
    monkeypatch.setattr(verdicts, "cache_directory", lambda: tmp_path)


def runtime_of(backend, named):
    transport = mock.MagicMock(size=1, inbox_bytes=0, hosts=())
    transport.name, transport.agreement.exchange = "peer memory", lambda message: [message]
    return Runtime(transport, NVLINK, backend, named=named)


def planned(runtime, call):
    return runtime._plan(SimpleNamespace(task=call, sms=108), "auto")


@pytest.mark.parametrize("collective", SCHEDULES)
def test_each_collective_can_be_one_launch(collective):
    options = planner.options(task(collective), Setting("ampere", "peer memory", NVLINK, 108))
    kernels = {option.kernel for option in options if option.executor == "fused"}
    assert kernels
    assert kernels <= set(TILINGS)


@pytest.mark.parametrize("variant", LACKED, ids=range(len(LACKED)))
def test_what_it_lacks_raises_by_name_and_otherwise_goes_to_cublas(variant):
    call = task("scatter")._replace(variant=variant)
    with pytest.raises(TypeError, match="which the ampere backend does not take"):
        planned(runtime_of("ampere", named=True), call)
    runtime = runtime_of("portable", named=False)
    runtime.ampere_rows = {"scatter": 1}
    assert planned(runtime, call).backend == "portable"


def test_a_group_takes_it_only_where_the_doctor_saw_it_win(tmp_path):
    def race(group, collective, rows, width):
        wins = {"gather": rows != 512, "scatter": width == 8192, "all-reduce": True}[collective]
        return Timing(0.9 if wins else 0.995, 0, None), Timing(1, 0, None)

    runtime, gpus = runtime_of("portable", named=False), ["first", "second"]
    assert verdicts.recall(runtime.transport, gpus) == {}
    assert planned(runtime, task("gather")).backend == "portable"
    group = SimpleNamespace(size=2, rank=0, runtime=runtime)
    topology = SimpleNamespace(gpus=gpus, sites=[SimpleNamespace(capability=(8, 0))] * 2)
    with (
        mock.patch.object(backends, "_race", race),
        mock.patch.multiple(torch.cuda, Stream=mock.DEFAULT, stream=mock.MagicMock()),
    ):
        (finding,) = backends.check_backends(group, topology)
    assert "gather from 2048 rows, all-reduce from 128 rows" in finding.summary
    assert verdicts.recall(runtime.transport, gpus) == {"gather": 2048, "all-reduce": 128}
    assert verdicts.recall(runtime.transport, gpus[:1]) == {}
    calls = task("gather", 2048), task("gather", 2047), task("scatter", 8192)
    assert [planned(runtime, call).backend for call in calls] == ["ampere", "portable", "portable"]
    assert "doctor timed" in planned(runtime, calls[0]).why
    (path,) = (tmp_path / "backends").iterdir()
    for damaged in ("{", "[]", json.dumps({"version": 1, "ampere_from_rows": {"gather": "x"}})):
        path.write_text(damaged)
        assert verdicts.recall(runtime.transport, gpus) == {}


def test_a_local_gemm_takes_it_only_while_the_tuning_file_says_so():
    gpu, numbers = SimpleNamespace(name="A100", is_hopper=False), Numbers(torch.device("cpu"))
    case = tuning.Case("A100", 108, Shape(16, (24,), 32), Variant())

    def tiling_for(rows, capability=(8, 0)):
        a, b, out = numbers(rows, 32), numbers(24, 32).T, numbers(rows, 24)
        with mock.patch.object(launch, "prepare") as prepare:
            family = families.local_family("bfloat16", capability)
            family.bind(gpu, 108, EagerFrame(a.device), Matrices(a, [b], [out], IDENTITY))
        if prepare.called:
            return prepare.call_args.args[-1].tiling
        assert_exact(out, product(a, b))
        return None

    assert tiling_for(16) is None
    tuning.add(tuning.tuning_path(), {case: TILINGS[1]})
    assert [tiling_for(16), tiling_for(17), tiling_for(16, (7, 5))] == [TILINGS[1], None, None]
    tuning.add(tuning.tuning_path(), {case: None})
    assert tiling_for(16) is None


def test_explain_knows_it():
    assert "ampere over peer memory" in output_of("explain --shape 4096x8192x4096 --backend ampere")


@pytest.mark.gpu
def test_tune_stores_a_tiling_only_if_it_beat_cublas(monkeypatch):
    from distgemm.cuda.driver import get_device

    monkeypatch.setattr(get_device(torch.cuda.current_device()), "is_hopper", False)
    output = output_of("tune --shape 256x512x1020")
    assert "cuBLAS" in output
    assert bool(tuning.read(tuning.tuning_path())) == ("the same" not in output)


@pytest.mark.gpu
def test_the_doctors_race_runs_both_backends():
    with dg.init(backend="portable") as group, torch.cuda.stream(torch.cuda.Stream()):
        with mock.patch.object(launch, "bind", wraps=launch.bind) as bind:
            ours, library = backends._race(group, "gather", 512, 1024)
        assert (bind.call_count, group.last_plan.backend) == (1, "portable")
        assert ours.result.shape == library.result.shape == (512, 1024)
