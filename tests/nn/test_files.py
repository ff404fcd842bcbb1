"""`load_safetensors` chooses a folder's files as `from_pretrained` does."""

import json

import pytest
import torch
from safetensors.torch import save_file

import distgemm as dg

INDEX = "model.safetensors.index.json"


def write(folder, name, content):
    if isinstance(content, dict):
        (folder / name).write_text(json.dumps(content))
    else:
        save_file({"weight": torch.full((2, 2), float(content))}, folder / name)


def index_of(name):
    return {"weight_map": {"weight": name}}


@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors": 1, "model_old.safetensors": 9, "a.safetensors": 9},
        {"model.safetensors": 1, INDEX: index_of("gone.safetensors")},
        {"model.safetensors": 1, INDEX: index_of("old.safetensors"), "old.safetensors": 9},
        {INDEX: index_of("part.safetensors"), "part.safetensors": 1, "stray.safetensors": 9},
        {
            "config.json": {"transformers_weights": "named.safetensors"},
            "named.safetensors": 1,
            "model.safetensors": 9,
        },
    ],
)
def test_leftovers_are_ignored(tmp_path, files):
    for name, content in files.items():
        write(tmp_path, name, content)
    model = torch.nn.Linear(2, 2, bias=False)
    dg.nn.load_safetensors(model, tmp_path)
    assert model.weight.eq(1).all()


def test_another_file_must_be_named(tmp_path):
    write(tmp_path, "model_old.safetensors", 9)
    model = torch.nn.Linear(2, 2, bias=False)
    with pytest.raises(FileNotFoundError, match="pass the path of the file"):
        dg.nn.load_safetensors(model, tmp_path)
    dg.nn.load_safetensors(model, tmp_path / "model_old.safetensors")
    assert model.weight.eq(9).all()
