"""Gradients, the layers, `parallelize` and checkpoints, on real ranks.

They share two jobs, because a rank takes ten seconds to import torch's compiler and transformers.
"""

import pytest

from tests.programs import experts
from tests.ranks import PROGRAMS, ROOT, assert_sections_pass, run_in_one_job, run_sections

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUANTIZED = ["mlps", "linears", "conversions", "mistakes"]
SECTIONS = {
    "gradients": ["gathers", "reductions", "lists", "autocast", "bad_arguments", "compiled"],
    "experts": [section.__name__ for section in experts.SECTIONS],
    "layers": [
        "layer_pairs",
        "lists",
        "different_seeds",
        "bad_inputs",
        "ways_to_run",
        "mlp_costs",
        "compiled",
        "training",
    ],
    "quantized_layers": [*QUANTIZED, "sparse_gradients", "compiling"],
    "models": ["families", "plans", "state_dicts", "safetensors", "save"],
}


@pytest.fixture(scope="module")
def smollm():
    """Its folder, or why it cannot be fetched."""
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(SMOLLM, allow_patterns=["*.json", "*.jinja", "*.safetensors"])
    except Exception as error:  # the hub's client has no one class for these
        return error


@pytest.fixture
def _needs_smollm(smollm):
    if isinstance(smollm, Exception):
        pytest.skip(f"{SMOLLM} cannot be fetched: {smollm}")


@pytest.fixture(scope="module")
def environment(tmp_path_factory, smollm):
    return {"FOLDER": tmp_path_factory.mktemp("models"), "SMOLLM": smollm}


@pytest.fixture(scope="module")
def three_ranks(environment, smollm):
    commands = {name: [PROGRAMS / f"{name}.py", *sections] for name, sections in SECTIONS.items()}
    if not isinstance(smollm, Exception):
        example, question = ROOT / "examples" / "generate.py", "What is the capital of France?"
        commands["smollm"] = [PROGRAMS / "models.py", "smollm"]
        commands["generate"] = [example, question, "--model", smollm, "--tokens", 10]
    return run_in_one_job(3, commands, launcher="mpi", environment=environment, timeout=480)


@pytest.fixture(scope="module")
def four_ranks(environment, three_ranks):
    """These load the checkpoint that the three have saved."""
    commands = {"train": [PROGRAMS / "data_parallel.py"], "load": [PROGRAMS / "models.py", "load"]}
    return run_in_one_job(4, commands, launcher="torch", environment=environment)


@pytest.mark.parametrize("program", SECTIONS)
def test_sharded_matches_unsharded(three_ranks, program):
    assert_sections_pass(three_ranks[program], 3, SECTIONS[program])


@pytest.mark.usefixtures("_needs_smollm")
def test_a_real_model_gives_the_same_tokens(three_ranks):
    assert_sections_pass(three_ranks["smollm"], 3, ["smollm"])


@pytest.mark.usefixtures("_needs_smollm")
def test_the_generation_example(three_ranks):
    job = three_ranks["generate"]
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.count("Paris") == 1


def test_tensor_parallel_inside_data_parallel(four_ranks):
    job = four_ranks["train"]
    assert job.returncode == 0, job.stdout + job.stderr


def test_a_checkpoint_loads_on_another_number_of_ranks(four_ranks):
    assert_sections_pass(four_ranks["load"], 4, ["load"])


@pytest.mark.gpu
def test_layers_on_a_gpu():
    sections = ["first_use_in_backward", "captured", "llama", "training"]
    run_sections(2, PROGRAMS / "gpu_layers.py", sections, gpus=True)


@pytest.mark.gpu
def test_quantized_layers_on_a_gpu():
    """The other sections are the same on any backend, and would compile many kernels."""
    run_sections(3, PROGRAMS / "quantized_layers.py", QUANTIZED, gpus=True)
