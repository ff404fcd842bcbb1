"""The layers, `parallelize` and checkpoints, on real ranks."""

import pytest

from tests.ranks import PROGRAMS, run_ranks, run_sections

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def fetch_smollm():
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(SMOLLM, allow_patterns=["*.json", "*.jinja", "*.safetensors"])
    except Exception as error:  # the hub's client has no one class for these
        pytest.skip(f"{SMOLLM} cannot be fetched: {error}")


def test_layers_match_unsharded_ones():
    sections = ["layer_pairs", "lists", "different_seeds", "bad_inputs", "ways_to_run"]
    run_sections(3, PROGRAMS / "layers.py", [*sections, "mlp_costs", "compiled", "training"])


def test_models_and_checkpoints(tmp_path):
    program, environment = PROGRAMS / "models.py", {"FOLDER": tmp_path}
    sections = ["families", "plans", "state_dicts", "safetensors", "save"]
    run_sections(3, program, sections, environment=environment)
    run_sections(2, program, ["load"], environment=environment, launcher="torch")


def test_a_real_model_gives_the_same_tokens():
    run_sections(3, PROGRAMS / "models.py", ["smollm"], environment={"SMOLLM": fetch_smollm()})


def test_tensor_parallel_inside_data_parallel():
    job = run_ranks(4, PROGRAMS / "data_parallel.py", launcher="torch")
    assert job.returncode == 0, job.stdout + job.stderr


@pytest.mark.gpu
def test_layers_on_a_gpu():
    sections = ["first_use_in_backward", "captured", "llama", "training"]
    run_sections(2, PROGRAMS / "gpu_layers.py", sections, gpus=True)


@pytest.mark.parametrize("gpus", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_quantized_layers(gpus):
    sections = ["mlps", "linears", "conversions", "mistakes"]
    if not gpus:  # these are the same on any backend, and would compile many kernels
        sections += ["sparse_gradients", "compiling"]
    run_sections(3, PROGRAMS / "quantized_layers.py", sections, gpus=gpus)
