"""`MixtureOfExperts` and transformers' experts. test_layers.py has sliced ones on three ranks."""

import dataclasses
import functools

import pytest
import torch

import distgemm as dg
from distgemm import functional
from distgemm.schedules import slabs
from distgemm.schedules.checker import check, check_crossings
from distgemm.schedules.program import Problem, Product, number_hosts
from tests.exact import Numbers
from tests.jobs import Job
from tests.programs import expert_models, experts, whole_experts


def without_reads(program):
    """The checker knows only a regather whose products do not use what it gathers."""
    actions = [a._replace(reads=()) if isinstance(a, Product) else a for a in program.actions]
    return dataclasses.replace(program, actions=tuple(actions))


@pytest.mark.parametrize("sizes", [(9, 9), (7, 0, 2), (0, 0, 1), (5, 1, 0, 8, 3, 3, 0, 2)])
@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("ranks_on_a_host", [2, 3, 8])
def test_programs(sizes, count, ranks_on_a_host):
    hosts = number_hosts([rank // ranks_on_a_host for rank in range(len(sizes))])
    problem = Problem("scatter", sizes, 20, regathers=True, hosts=hosts)
    programs = slabs.build(problem, count, problem.full_extent)
    check([without_reads(program) for program in programs])
    check_crossings(programs)
    for program in programs:
        for slab in slabs.cut(problem, count):
            foreign = {box for owner, box in enumerate(slab) if box.area and owner != program.rank}
            products = [a for a in program.actions if isinstance(a, Product) and a.box in slab]
            assert products
            assert all({chunk.box for chunk in product.reads} == foreign for product in products)


def test_one_rank():
    with dg.init(device="cpu") as group:
        experts.experts_in_slabs(group, Numbers(group.device))
        for sizes, options in [((8, 0, 2), {}), ((8, 8, 2), {"slabs": 0})]:
            with pytest.raises(ValueError, match="positive integer"):
                dg.nn.MixtureOfExperts(*sizes, group=group, **options)
        for text, options in [
            ("shard must be one of", {"shard": "tokens"}),
            ("activation must be one of 'swiglu'", {"activation": "relu"}),
            ("slabs needs", {"shard": "experts", "slabs": 2}),
        ]:
            with pytest.raises(ValueError, match=text):
                dg.nn.MixtureOfExperts(8, 8, 2, group=group, **options)
        weight = torch.zeros(2, 8, 4)
        with pytest.raises(ValueError, match="biases must have the shapes"):
            dg.nn.MixtureOfExperts.from_weights(
                weight, weight, weight.mT, group=group, biases=[weight[..., 0]] * 3
            )
        with pytest.raises(ValueError, match="gate and up must be"):
            dg.nn.MixtureOfExperts.from_weights(weight, weight, weight, group=group)


def test_an_invariant_group_is_refused():
    with dg.init(device="cpu", invariant=True) as group:
        refused = functools.partial(
            pytest.raises, ValueError, match="order that depends on the ranks"
        )
        for shard in "features", "experts":
            with refused():
                dg.nn.MixtureOfExperts(8, 8, 2, group=group, shard=shard)
        x, weight = torch.ones(1, 8), torch.ones(2, 8, 8)
        with refused():
            functional.mixture_of_experts(x, x.long(), x, [weight] * 3, group)
        model = expert_models.tiny("mixtral", group)
        with refused():
            dg.nn.parallelize(model, group)
        assert expert_models.is_untouched(model)


@pytest.mark.parametrize("case", whole_experts.CASES)
def test_whole_experts_on_one_rank(case):
    with dg.init(device="cpu") as group:
        case(group, Numbers(group.device))


def whole(job, cases=whole_experts.CASES, models=()):
    return job.cases("whole_experts", cases) + job.cases("expert_models", models)


@pytest.mark.parametrize(
    "case",
    whole(Job(4, launcher="torch"), models=["families", "real_sizes"])
    + whole(Job(2, launcher="torch"), ["any_division"], expert_models.CASES[:-1]),
)
def test_cpu_ranks(case):
    case.run()


@pytest.mark.parametrize(
    "case",
    whole(Job(4, gpus=True))
    + whole(Job(None, gpus=True), ["any_division", "replays_with_new_routing"])
    + whole(Job(4, gpus=True, environment={"TEST_HOSTS": 2}), ["any_division", "captured"])
    + whole(Job(2, launcher="torch", gpus=True), ["any_division"], ["families", "in_fp8"]),
)
def test_gpu_ranks(case):
    case.run()
