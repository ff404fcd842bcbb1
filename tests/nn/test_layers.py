"""The layers, `parallelize`, and what torch and Hugging Face do with them, on real ranks.

The cases share few launches, because a rank takes ten seconds to import transformers.
"""

from importlib.metadata import distributions

import pytest
from packaging.requirements import Requirement

from tests.jobs import Job
from tests.programs import (
    data_parallel,
    ecosystem,
    experts,
    gpu_layers,
    hugging_face,
    layers,
    models,
    quantized_layers,
    sequence,
)

GRADIENTS = ["gathers", "reductions", "lists", "autocast", "bad_arguments", "compiled"]
PRETRAINED = {"SMOLLM": "HuggingFaceTB/SmolLM2-135M-Instruct", "PYTHIA": "EleutherAI/pythia-70m"}
LONG = {"timeout": 590}
NEEDS = dict.fromkeys(["lora", "lora_beside_fp8", "trainer_resumes", "fine_tuning"], "peft>=0.22")
NEEDS |= dict.fromkeys(["trainer_evaluates", "trainer_loads_experts"], "accelerate")
NEEDS |= dict.fromkeys(["taking_over", "wrongly_sharded", "trainer", "accelerator"], "accelerate")


def where_installed(cases):
    def marks(case):
        needed = Requirement(NEEDS.get(case.name, "pytest"))
        found = next(iter(distributions(name=needed.name)), None)
        is_met = found is not None and found.version in needed.specifier
        return [pytest.mark.skipif(not is_met, reason=f"needs {needed}")]

    return [case._replace(marks=[*case.marks, *marks(case.values[0])]) for case in cases]


def on_two(job):
    return where_installed(
        job.cases("ecosystem", ecosystem.CASES)
        + job.cases("hugging_face", hugging_face.CASES)
        + job.cases("sequence", sequence.CASES)
    )


def on_three(job):
    return job.cases("models", models.CASES) + job.cases("sequence", ["families"])


def on_four(job):
    return job.cases("data_parallel", data_parallel.CASES) + job.cases("sequence", ["memory"])


def of_layers(job):
    return (
        job.cases("gradients", GRADIENTS)
        + job.cases("experts", experts.SECTIONS)
        + job.cases("layers", layers.CASES)
        + job.cases("quantized_layers", quantized_layers.CASES)
    )


@pytest.mark.parametrize(
    "case",
    of_layers(Job(3, launcher="mpi", **LONG))
    + on_two(Job(2, launcher="torch", **LONG))
    + on_three(Job(3, launcher="mpi", **LONG))
    + on_four(Job(4, launcher="torch", **LONG))
    + Job(None).cases("models", ["families", "pretrained_folders"])
    + Job(2, launcher="torch", **LONG).cases("sweep", ["sweep"]),
)
def test_cpu_ranks(case):
    case.run()


@pytest.mark.parametrize(
    "case",
    Job(2, gpus=True).cases("gpu_layers", gpu_layers.CASES)
    # The other cases are the same on any backend, and would compile many kernels.
    + Job(3, gpus=True).cases("quantized_layers", ["mlps", "linears", "conversions", "mistakes"])
    + Job(2, gpus=True).cases("models", models.CASES)
    + on_two(Job(2, launcher="torch", gpus=True))
    + on_four(Job(4, launcher="torch", gpus=True))
    + Job(2, launcher="torch", gpus=True, **LONG).cases("sweep", ["sweep"]),
)
def test_gpu_ranks(case):
    print(*case.run()[:1])


@pytest.fixture(scope="module")
def pretrained():
    """The folders of the real models."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.jinja", "*.safetensors"]
    try:
        return {
            key: snapshot_download(name, allow_patterns=patterns)
            for key, name in PRETRAINED.items()
        }
    except Exception as error:  # the hub's client has no one class for these
        pytest.skip(f"a pretrained model cannot be fetched: {error}")


@pytest.mark.parametrize(
    "case",
    Job(3, launcher="mpi").cases("models", ["smollm", "the_generation_example"])
    + where_installed(Job(2, launcher="torch").cases("hugging_face", ["fine_tuning"])),
)
def test_pretrained_models(case, pretrained):
    print(*case.run(**pretrained)[:1])
