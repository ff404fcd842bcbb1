"""Saving and loading FP8 weights, and Hugging Face's checkpoints with 128x128 blocks.

Usage: fp8_checkpoints.py [SECTION...]. Prints a line for each section that passes.
"""

import contextlib
import copy
import io
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import distgemm as dg
from distgemm.nn import fp8_weight
from tests.encoded import E4M3
from tests.programs.operations import main
from tests.programs.transformer import PlainMLP, equal, shared_folder, wait_for_all

SCALINGS, SCALE = ("tensor", "row", "128x128"), "_scale_inv"
HIDDEN, WHOLE_BLOCKS, RAGGED = 272, 512, 600


@contextlib.contextmanager
def rounding_again(*keys):
    with mock.patch.object(fp8_weight._log, "warning") as warning:
        yield
    assert {call.args[1] for call in warning.call_args_list} == set(keys)


def written(state, name, group):
    path = shared_folder(f"{name}.{group.rank}.safetensors")
    save_file(state, path)
    return path


def in_fp8(state, scaling, keys):
    """A checkpoint as a single device would write it, and the wide weights that it stands for."""
    stored, wide = dict(state), dict(state)
    for key in keys:
        rows, columns = state[key].shape
        stored[key], scale = dg.quantize(state[key], scaling)
        stored[key + SCALE] = scale
        if scaling == "128x128":
            scale = torch.kron(scale, torch.ones(128, 128))[:rows, :columns]
        wide[key] = stored[key].float() * scale
    return stored, wide


def uneven(module):
    """No scale would serve its neighbour's weights."""
    for weight in module.parameters():
        if weight.dim() > 1:
            rows, columns = (2 ** (torch.arange(n) // 128 % 2) for n in weight.shape[-2:])
            weight.data *= rows[:, None] * columns * 0.5
    return module


def assert_near(result, expected, tolerance):
    error = (result.float().cpu() - expected).norm() / expected.norm()
    assert error < tolerance, error


class Layers(nn.Module):
    def __init__(self, width, group, device=None):
        super().__init__()
        options = {"group": group, "device": device, "dtype": torch.bfloat16}
        self.mlp = dg.nn.GatedMLP(HIDDEN, width, bias=True, **options)
        self.listed = dg.nn.ColumnParallelLinear(HIDDEN, [width, 1], **options)
        self.moe = dg.nn.MixtureOfExperts(HIDDEN, width, 2, **options)

    def forward(self, x):
        routing = torch.tensor([[0, 1]] * len(x)), torch.ones(len(x), 2)
        return self.mlp(x), *self.listed(x), self.moe(x, *routing)


def round_trips(group, numbers):
    """Each way gives the same bits, whether or not the shards end at whole blocks."""
    for scaling, width in [*itertools.product(SCALINGS, [RAGGED]), ("128x128", WHOLE_BLOCKS)]:
        torch.manual_seed(0)
        x, wide = torch.randn(3, HIDDEN).bfloat16(), Layers(width, group)
        model = dg.nn.quantize_weights(copy.deepcopy(wide), scaling)
        blank = dg.nn.quantize_weights(Layers(width, group), scaling)
        expected, whole = model(x), dg.nn.full_state_dict(model)
        assert whole["mlp.down_proj.weight"].dtype == E4M3
        path, folder = written(whole, "round", group), shared_folder(f"{scaling}{width}")
        torch.save(model.state_dict(), file := io.BytesIO())
        dcp.save(get_model_state_dict(model), checkpoint_id=folder)

        def distributed(other, folder=folder):
            dcp.load(state := get_model_state_dict(other), checkpoint_id=folder)
            set_model_state_dict(other, state)

        own = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        states = whole, own, wide.state_dict()
        loads = [lambda other, state=state: other.load_state_dict(state) for state in states]
        loads += [distributed, lambda other, path=path: dg.nn.load_safetensors(other, path)]
        with rounding_again():
            for load in loads:
                load(other := copy.deepcopy(blank))
                equal(other(x), expected)
            dg.nn.load_safetensors(other := Layers(width, group, "meta"), path)
        assert other.mlp.up_proj.weight.scaling == scaling
        equal(other(x), expected)


def from_another_number_of_ranks(group, numbers):
    """Only blocks that the shards cut apart are rounded again."""
    for scaling, width in [*itertools.product(SCALINGS, [RAGGED]), ("128x128", WHOLE_BLOCKS)]:
        torch.manual_seed(0)
        plain, x = uneven(PlainMLP(HIDDEN, width)), torch.randn(40, HIDDEN).bfloat16()
        stored, wide = in_fp8(plain.state_dict(), scaling, keys := list(plain.state_dict()))
        plain.load_state_dict(wide)
        mlp = dg.nn.GatedMLP(HIDDEN, width, group=group, device="meta", dtype=torch.bfloat16)
        cuts = scaling == "128x128" and width == RAGGED and group.size > 1
        with rounding_again(*keys * (cuts and group.rank > 0)):
            dg.nn.load_safetensors(mlp, written(stored, "another", group))
        assert_near(mlp(x.to(group.device)), plain(x.float()), 0.08 if cuts else 0.06)
        if not cuts:
            equal(dg.nn.full_state_dict(mlp), stored)


def hugging_face(group, numbers):
    from tests.programs.expert_models import FAMILIES, TINY
    from tests.programs.models import prompt, small

    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "head_dim": 64}
    deepseek = TINY | FAMILIES["deepseek_v3"] | {"moe_intermediate_size": 256}
    deepseek |= {"first_k_dense_replace": 0, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
    for family, changes in {
        "qwen3": heads | {"num_key_value_heads": 4},
        "llama": heads | {"num_key_value_heads": 1},  # which every rank holds
        "phi3": heads | {"num_key_value_heads": 4, "intermediate_size": 512},
        "mixtral": heads | {"num_key_value_heads": 4, "num_local_experts": 2},
        "deepseek_v3": deepseek | {"v_head_dim": 16, "head_dim": 16, "num_experts_per_tok": 8},
    }.items():
        plain, folder = uneven(small(family, **sizes | changes)), shared_folder(family)
        plain.save_pretrained(folder)
        wait_for_all(group)
        state = load_file(folder / "model.safetensors")
        keys = [key for key in state if "proj" in key or ".experts." in key]
        stored, wide = in_fp8(state, "128x128", keys)
        with torch.device("meta"):
            model, widened = (
                dg.nn.parallelize(small(family, **sizes | changes), group) for _ in "ab"
            )
        dg.nn.load_safetensors(widened, written(wide, "wide", group))
        with rounding_again():
            dg.nn.load_safetensors(model, path := written(stored, "fp8", group))
        loaded, expected = (dg.nn.full_state_dict(each) for each in (model, widened))
        # Not every release of transformers has a plan for DeepSeek's attention.
        unsharded = "_a_proj" if "self_attn" in "".join(plain.tp_plan) else "self_attn"
        for key, weight in expected.items():
            is_quantized = "proj" in key and unsharded not in key
            assert loaded[key].dtype == (E4M3 if is_quantized else torch.float32), key
            scale = loaded.get(key + SCALE, torch.ones(()))
            equal(fp8_weight.widened(loaded[key], scale, weight), weight)
        with torch.no_grad():
            logits = model(prompt(group)).logits
            assert_near(logits, widened(prompt(group)).logits, 0.08)
            for again in path, written(loaded, "again", group):
                dg.nn.load_safetensors(model, again)
                equal(model(prompt(group)).logits, logits)
    with pytest.raises(ValueError, match="from_pretrained would not find the scales"):
        model.save_pretrained(shared_folder("refused"))


def mistakes(group, numbers):
    from tests.programs.models import small

    torch.manual_seed(0)
    state, key = PlainMLP(HIDDEN, WHOLE_BLOCKS).state_dict(), "up_proj.weight"
    stored, _ = in_fp8(state, "128x128", list(state))
    wide = dg.nn.GatedMLP(HIDDEN, WHOLE_BLOCKS, group=group)
    with pytest.raises(ValueError, match=r"gate_proj\.weight is in FP8, and would lose its scales"):
        wide.load_state_dict(stored, strict=False)
    quantized = dg.nn.quantize_weights(copy.deepcopy(wide), "128x128")
    for text, broken in {
        f"{key}{SCALE} is missing": {k: v for k, v in stored.items() if k != key + SCALE},
        "has scales, but its dtype is torch.float32": stored | {key: state[key]},
        r"has shape \(8, 5\), which is not": stored | {key + SCALE: torch.ones(8, 5)},
        "floating-point numbers": stored | {key + SCALE: stored[key + SCALE].byte()},
    }.items():
        with pytest.raises(RuntimeError, match=text):
            quantized.load_state_dict(broken, strict=False)
        with pytest.raises(ValueError, match=text):
            dg.nn.load_safetensors(wide, written(broken, "broken", group))
        assert wide.gate_proj.weight.dtype == torch.float32

    # The blocks of gate and up number as many as those of both together, but lie elsewhere.
    plain = small("mixtral", intermediate_size=200, num_hidden_layers=1, num_local_experts=2)
    plain.save_pretrained(folder := shared_folder("ragged"))
    wait_for_all(group)
    state = load_file(folder / "model.safetensors")
    stored, _ = in_fp8(state, "128x128", [key for key in state if ".experts." in key])
    with pytest.raises(ValueError, match=r"gate_up_proj .* not made of whole 128x128 blocks"):
        dg.nn.load_safetensors(dg.nn.parallelize(plain, group), written(stored, "ragged", group))


CASES = [round_trips, from_another_number_of_ranks, hugging_face, mistakes]

if __name__ == "__main__":
    main(CASES)
