"""Checks that `parallelize` shards the experts of transformers' models, on 2 or 4 ranks."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import transformers
from torch.distributed.tensor import Shard

import distgemm as dg
from tests.programs.models import assert_acts_like, is_untouched, prompt, small
from tests.programs.operations import main
from tests.programs.transformer import close, equal

# Six experts leave the last of four ranks none.
TINY = {"num_attention_heads": 8, "num_key_value_heads": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "mixtral": {"num_local_experts": 6},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 24},
    "gpt_oss": {"num_local_experts": 8, "swiglu_limit": 0.5},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 24,
        "first_k_dense_replace": 1,
        "n_group": 2,
        "topk_group": 1,
        "num_key_value_heads": 8,
        **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "v_head_dim"], 16),
        **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim"], 8),
    },
}
# Where the largest released model differs from the config's defaults.
REAL = {
    "qwen3_moe": {
        "hidden_size": 4096,
        "num_hidden_layers": 94,
        "num_attention_heads": 64,
        "head_dim": 128,
        "moe_intermediate_size": 1536,
    }
}


def tiny(family, group):
    model = small(family, **TINY | FAMILIES[family])
    for parameter in model.parameters():  # zero routers and biases would hide mistakes
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model.to(group.device)


def families(group, numbers):
    for family in FAMILIES:
        for sequence_parallel in False, True:
            plain = tiny(family, group)
            model = copy.deepcopy(plain)
            dg.nn.parallelize(model, group, sequence_parallel=sequence_parallel)
            experts = model.model.layers[1].mlp.experts
            assert all(weight.placements == (Shard(0),) for weight in experts.parameters())
            assert (experts._activation == "swiglu") == (family != "gpt_oss")
            equal(dg.nn.full_state_dict(model), plain.state_dict(), check_device=False)
            assert_acts_like(model, plain, group)
        options = {"max_new_tokens": 3, "do_sample": False}
        equal(*(m.eval().generate(prompt(group), **options) for m in (model, plain)))


def checkpointed_and_compiled(group, numbers):
    for family in "mixtral", "gpt_oss":
        plain = tiny(family, group)
        model = dg.nn.parallelize(copy.deepcopy(plain), group)
        model.gradient_checkpointing_enable()
        assert_acts_like(model.train(), plain.train(), group)
        model.gradient_checkpointing_disable()
        model.model.layers[1].mlp.compile(fullgraph=True, backend="aot_eager")
        assert_acts_like(model, plain, group)


def checkpointed_on_a_rank_without_experts(group, numbers):
    for sequence_parallel in False, True:
        options = TINY | {"num_local_experts": 1, "num_experts_per_tok": 1}
        plain = small("mixtral", **options).to(group.device)
        model = dg.nn.parallelize(copy.deepcopy(plain), group, sequence_parallel=sequence_parallel)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        assert_acts_like(model, plain, group)


def in_fp8(group, numbers):
    x = torch.randn(1, 20, 96, generator=numbers.generator, device=group.device)
    for family, scaling in itertools.product(("mixtral", "gpt_oss"), ("tensor", "row", "128x128")):
        plain = tiny(family, group)
        model = dg.nn.parallelize(copy.deepcopy(plain), group)
        state = dg.nn.full_state_dict(dg.nn.quantize_weights(model, scaling))
        for buffer in model.model.layers[1].mlp.experts.buffers():
            buffer.zero_()
        model.load_state_dict(state)
        with torch.no_grad():
            result, expected = (m.model.layers[1].mlp(x)[0] for m in (model, plain))
        assert 0 < (result - expected).norm() < 0.1 * expected.norm()


def by_a_plan(group, numbers):
    plain = tiny("mixtral", group)
    model = copy.deepcopy(plain)
    with pytest.raises(TypeError, match=r"expert module .* is MixtralSparseMoeBlock"):
        dg.nn.parallelize(model, group, {"model.layers.*.mlp": "experts"})
    assert is_untouched(model)
    dg.nn.parallelize(model, group, {"model.layers.0.mlp.experts": "experts"})
    placements = [layer.mlp.experts.down_proj.placements[0] for layer in model.model.layers]
    assert [placement.is_shard() for placement in placements] == [True, False]
    close(model(prompt(group)).logits, plain(prompt(group)).logits)

    # As transformers 5.17 has them: a plan that slices the experts, and for gpt-oss none.
    slicing = {".gate_up_proj": "packed_colwise", ".down_proj": "rowwise", "": "moe_tp_experts"}
    for stock in {f"model.layers.*.mlp.experts{key}": style for key, style in slicing.items()}, {}:
        model = copy.deepcopy(plain)
        model.config.base_model_tp_plan = stock or None
        with mock.patch.object(type(model), "tp_plan", stock):
            dg.nn.parallelize(model, group)
        assert model.model.layers[1].mlp.experts.down_proj.placements == (Shard(0),)
        close(model(prompt(group)).logits, plain(prompt(group)).logits)


def real_sizes(group, numbers):
    for family in FAMILIES:
        config = transformers.AutoConfig.for_model(family, **REAL.get(family, {}))
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        parameters = list(dg.nn.parallelize(model, group).parameters())
        total = sum(parameter.numel() for parameter in parameters)
        sharded = sum(p.numel() for p in parameters if p.to_local().numel() < p.numel())
        print(f"{family}: {sharded / total:.1%} of {total / 1e9:.1f} billion parameters")
        assert total > 40e9
        assert sharded >= 0.9 * total


CASES = [
    families,
    checkpointed_and_compiled,
    checkpointed_on_a_rank_without_experts,
    in_fp8,
    by_a_plan,
    real_sizes,
]

if __name__ == "__main__":
    main(CASES)
