"""`study --model`: the GEMMs that it reads from a model, and its answer for the whole model."""

import json

import pytest
import transformers

from distgemm.tools.study import layers, report, sizing
from distgemm.tools.study.analysis import curves_of
from distgemm.tools.study.layers import Gemm, Model
from distgemm.tools.study.model import read_model
from distgemm.tools.study.points import points_of
from distgemm.tools.study.results import Method, Outcome, Study
from tests.commands import assert_refused, output_of
from tests.ranks import ROOT

LLAMA = ROOT / "benchmarks" / "llama-3-70b.json"
GEMMA = {
    "model_type": "gemma3_text",
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
}


def read(tmp_path, config):
    if isinstance(config, str):
        transformers.AutoConfig.for_model(config).save_pretrained(tmp_path)
    else:
        (tmp_path / "config.json").write_text(json.dumps(config), "utf-16")
    return read_model(str(tmp_path))


def test_llamas_config_gives_the_suites_shapes_and_its_published_size():
    model = read_model(str(LLAMA))
    found = {layer._replace(name="") for layer in model.layers([64, 512, 2048, 8192])}
    assert found == set(layers.of_suite("llama-3-70b"))
    assert model.split_parameters + model.whole_parameters == 70_553_706_496
    assert {gemm.calls for gemm in model.gemms} == {80}


@pytest.mark.parametrize(
    ("config", "widths", "head_groups"),
    [
        ("vaultgemma", [4096, 2048, 18432, 9216], 4),
        ("lfm2", [3840, 2560, 16384, 8192], 8),
        ("gpt2", [2304, 768, 3072, 3072], 12),
        ("gpt_bigcode", [896, 768, 3072, 3072], 1),
        ("falcon", [4672, 4544, 18176, 18176], 1),
        ("bert", [2304, 768, 3072, 3072], 12),
        ("opt", [2304, 768, 3072, 3072], 12),
        ("t5", [1536, 512, 2048, 2048], 8),
        ("phi3", [9216, 3072, 16384, 8192], 32),
        ("mllama", [6144, 4096, 28672, 14336], 8),
        ("mixtral", [6144, 4096, 28672, 14336], 8),
        ("gpt_oss", [5120, 4096, 5760, 2880], 8),
        ("qwen2_moe", [6144, 2048, 2816, 1408, 11264, 5632], 16),
        ({"model_type": "gemma3", "text_config": GEMMA}, [4096, 2048, 18432, 9216], 4),
        (GEMMA | {"hidden_size": 2304.0, "head_dim": 256.0}, [4096, 2048, 18432, 9216], 4),
        ({"model_type": "its_own", "llm_config": GEMMA}, [4096, 2048, 18432, 9216], 4),
    ],
)
def test_the_width_that_is_split_in_each_family(tmp_path, config, widths, head_groups):
    model = read(tmp_path, config)
    assert [gemm.n if gemm.gathers else gemm.k for gemm in model.gemms] == widths
    assert model.head_groups == head_groups


def test_all_experts_are_held_and_only_the_chosen_ones_run(tmp_path):
    model = read(tmp_path, "mixtral")
    assert model.split_parameters + model.whole_parameters == 46_702_792_704
    assert model.gemms[-1] == Gemm("expert down", 4096, 14336, False, 2 * 32)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "one JSON object"),
        ('{"n_embd": 8, "n_embd": 16}', '"n_embd" is given 2 times'),
        (
            '{"dim": 4096, "hidden_dim": 14336, "n_heads": 32, "n_kv_heads": 8, "head_dim": 128}',
            'lacks the "model_type" of a Hugging Face config.json',
        ),
        ('{"model_type": "its_own", "auto_map": {"AutoModel": "a.B"}}', "cannot build; list its"),
        ('{"model_type": "llama", "hidden_size": "8"}', "hidden_size"),
        ('{"model_type": "llama", "Hidden_Size": 64}', 'did you mean "hidden_size"'),
        ('{"model_type": "llama", "dim": 64}', 'lacks "hidden_size"'),
        ('{"model_type": "deepseek_v3", "hidden_size": 7168}', "latent attention"),
        ('{"model_type": "mamba", "hidden_size": 64}', "not a stack of transformer blocks"),
        ('{"model_type": "xlm", "emb_dim": 64}', "not a stack of transformer blocks"),
    ],
)
def test_what_cannot_be_read_is_refused(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    assert_refused(f"study --model {tmp_path} --out {tmp_path}/out", cause)
    assert not (tmp_path / "out").exists()


def test_a_name_on_the_hub(tmp_path, monkeypatch):
    cached = tmp_path / "models--org--tiny"
    (snapshot := cached / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (snapshot / "config.json").write_text(json.dumps(GEMMA))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert read_model("org/tiny").gemms[0].n == 4096
    assert_refused(f"study --model org/other --out {tmp_path}/out", "no such file, and the hub")
    assert_refused(f"study --model org/config.json --out {tmp_path}/out", "No such file")


def answer_for(head_groups=8, memory=None, rig=None, missing=None):
    """40 GB of split weights and 2 of whole ones. Prefill scales perfectly, and decode not."""
    model = Model("toy", 10, head_groups, 20 * 10**9, 10**9, [Gemm("up", 64, 8, True, 10)])
    choices = {"schedules": ["auto"], "dtypes": ["bfloat16"], "scalings": ["strong"]}
    points = points_of(
        model.layers([8, 512]), ops=[], measured=[1, 2, 4, 8], projected=[], **choices
    )
    study = Study(points, Method(rig), 0.7, model=model, gpu_memory_gb=memory)
    for point in points:
        seconds = {"distgemm": 8e-3 / point.ranks if point.m == 512 else 1e-3}
        if (point.m, point.ranks) != missing:
            study.measured[point.case] = Outcome.of_run(rig, seconds=seconds)
    (answer,) = sizing.answers(study, curves_of(study))
    return answer


@pytest.mark.parametrize(
    ("setting", "prefill", "decode"),
    [
        ({}, "8 ranks", "1 rank"),
        ({"head_groups": 2}, "2 ranks", "1 rank"),
        ({"memory": 20}, "8 ranks", "4 ranks"),
        ({"missing": (512, 8)}, "4 ranks", "1 rank"),
    ],
)
def test_the_answer_respects_heads_and_memory(setting, prefill, decode):
    expected = f"Use {prefill} for prefill (M = 512) and {decode} for decode (M = 8), by measured"
    assert answer_for(**setting).headline.startswith(expected)


def test_no_answer_comes_with_its_reasons():
    answer = answer_for(head_groups=2, memory=20)
    assert answer.headline.startswith("No rank count here suits")
    assert [(row["weights, GB"], row["prefill, ms"], row["ruled out"]) for row in answer.rows] == [
        ("42", "80", "too little memory"),
        ("22", "40", "too little memory"),
        ("12", "20", "cuts an attention head"),
        ("7", "10", "cuts an attention head"),
    ]
    assert answer_for(rig="mps").headline.startswith("No rank count is recommended")


def test_the_answer_leads_the_output_and_the_report(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "can_plot", lambda: False)
    line = f"study --model {LLAMA} --project h100 -n 1,2,4 --m 16 --out {tmp_path}"
    headline = output_of(line).splitlines()[0]
    assert headline.startswith("Use 4 ranks for prefill")
    assert f"<h2>{headline}</h2>" in (tmp_path / "report.html").read_text()
    assert output_of(f"{line} --gpu-memory 40").startswith("No rank count here suits")
    assert output_of(f"{line} --op all_gather_gemm").startswith("No rank count is recommended")
