"""Shards a tiny form of every causal language model in transformers that has a plan, on 2 ranks.

Every fifth is tried with sequence parallelism too. `--all` does that for each, and also tries
transformers' own sharding and taking that over. `--only=a,b` chooses the models.
"""

import copy
import functools
import sys
import warnings

import torch
import transformers
from transformers.distributed import DistributedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import distgemm as dg
from tests.programs.operations import main
from tests.programs.transformer import shared_folder, wait_for_all, whole

LARGEST = 20_000_000  # parameters
# Their plans name modules that only some forms of the model have.
WITH_SPARE_PATTERNS = {"qwen3_moe", "qwen2_moe", "deepseek_v3", "llama4_text"}
# Each value replaces a config's own under any of the names, unless that is off.
SIZES = {
    64: "hidden_size n_embd embedding_size",
    96: "intermediate_size intermediate_size_mlp n_inner ffn_hidden_size dense_intermediate_size "
    "vocab_size vocab_size_per_layer_input unpadded_vocab_size prefix_dense_intermediate_size "
    "ngram_vocab_size_base mlp_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank",
    16: "head_dim v_head_dim qk_head_dim global_head_dim swa_head_dim linear_key_head_dim "
    "linear_value_head_dim index_head_dim hidden_size_per_layer_input mamba_d_state "
    "ssm_state_size mamba_d_head mamba_head_dim mamba_chunk_size chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads",
    4: "num_attention_heads n_head num_experts num_local_experts n_routed_experts "
    "linear_num_key_heads linear_num_value_heads index_n_heads moe_num_experts "
    "num_hidden_layers n_layer swa_num_attention_heads",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k num_layers zero_expert_num "
    "n_groups swa_num_key_value_heads num_global_key_value_heads top_k_experts",
    1: "n_group topk_group first_k_dense_replace pad_token_id bos_token_id eos_token_id",
    0: "num_kv_shared_layers",
}
EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
HYBRID = {"num_experts_per_token": 2, "num_expert_group": 1}
# What a config leaves unset or derives from its usual sizes.
SPECIAL = {
    "bailing_hybrid": HYBRID,
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [2, 3, 3],
            }
        }
    },
    "deepseek_v2": EXPERTS,
    "dory": {  # which counts a layer's attention and its MLP apart
        "layer_types": ["sliding_attention", "mlp"] * 2 + ["full_attention", "mlp"],
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 2,
        "num_hidden_layers": 6,
    },
    "dots1": EXPERTS,
    "dots3_note_text": {
        "swa_head_dim": 16,
        "swa_qk_nope_head_dim": 8,
        "head_dim": 16,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_v_head_dim": 16,
        "swa_q_lora_rank": 32,
        "swa_kv_lora_rank": 32,
    },
    "falcon_h1": {"mamba_d_ssm": 128},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kimi_linear": HYBRID,
    "kolibri1_1": {"index_num_heads": 2, "index_layers": [3], "kv_source_layers": [0, 1, 2, 3]},
    "laguna": {"num_attention_heads_per_layer": [4] * 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4": {"moe_layers": [1, 3]},
    "llama4_text": {"moe_layers": [1, 3]},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "phi4_multimodal": {
        "vision_config": {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1},
        "audio_config": {"hidden_size": 32, "intermediate_size": 32, "num_blocks": 1}
        | dict.fromkeys(["nemo_conv_channels", "ext_pw_out_channel"], 32)
        | {"depthwise_separable_out_channel": 32},
    },
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
}


def families():
    chosen = next((word[7:].split(",") for word in sys.argv if word.startswith("--only=")), None)
    return chosen or [
        family
        for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if transformers.CONFIG_MAPPING[family].base_model_tp_plan
    ]


def tiny(family):
    usual = transformers.AutoConfig.for_model(family)
    if usual.get_text_config() is not usual:
        usual = usual.get_text_config()
    given = usual.to_dict()
    sizes = {
        name: size
        for size, names in SIZES.items()
        for name in names.split()
        if isinstance(given.get(name), int) and given[name]
    }
    if "kv_lora_rank" in sizes:
        sizes |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in sizes else {})
    for name, value in given.items():
        if isinstance(value, list) and len(value) == given.get("num_hidden_layers"):
            kinds = list(dict.fromkeys(value))
            sizes[name] = (kinds[:1] * 4 + kinds)[-4:]
    config = type(usual)(**sizes | SPECIAL.get(family, {}))

    def build():
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")

    with torch.device("meta"):
        assert (count := build().num_parameters()) < LARGEST, f"{count} parameters"
    model = build().float().eval()
    for parameter in model.parameters():  # zeros and ones would hide mistakes
        parameter.data += 0.02 * torch.randn_like(parameter)
    return model


def results(model):
    tokens = torch.arange(2, 20, device=model.device).view(2, 9)
    logits = model(input_ids=tokens, use_cache=False).logits
    logits.sin().sum().backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": logits.detach()} | {name: whole(grad) for name, grad in grads.items()}


def verdict(group, shard, expected):
    try:
        model = shard()
    except Exception as error:
        return f"refused: {error}"
    try:
        found = results(model)
        assert found.keys() == expected.keys()
        for name, right in expected.items():
            error = (found[name] - right).abs().max()
            assert error <= 1e-5 + 1e-3 * right.abs().max(), f"{name} is off by {error}"
        outcome = "right"
    except Exception as error:
        outcome = f"wrong: {error!r}"
    return max(group.runtime.from_every_rank("a test", outcome[:300]))


def by_us(group, plain, **options):
    return dg.nn.parallelize(copy.deepcopy(plain), group, **options)


def by_transformers(group, plain, family, takes_over):
    if group.rank == 0:
        plain.save_pretrained(shared_folder(family))
    wait_for_all(group)
    options = {"distributed_config": DistributedConfig(tp_size=2), "attn_implementation": "eager"}
    model = type(plain).from_pretrained(shared_folder(family), **options)
    return dg.nn.parallelize(model, group) if takes_over else model


def sweep(group, numbers):
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    ours, divided = {}, {}
    for index, family in enumerate(families()):
        try:
            plain = tiny(family).to(group.device)
            expected = results(copy.deepcopy(plain))
            assert expected["logits"].isfinite().all()
        except Exception as error:
            print(f"{family}: no tiny form: {error!r:.200}", flush=True)
            continue
        line = ours[family] = verdict(group, functools.partial(by_us, group, plain), expected)
        if "--all" in sys.argv or index % 5 == 0:
            shard = functools.partial(by_us, group, plain, sequence_parallel=True)
            divided[family] = verdict(group, shard, expected)
            line += f" | sequence-parallel {divided[family]}"
        if "--all" in sys.argv:
            for label, takes_over in ("theirs", False), ("taken over", True):
                shard = functools.partial(by_transformers, group, plain, family, takes_over)
                line += f" | {label} {verdict(group, shard, expected):.100}"
        print(f"{family}: {line}", flush=True)

    right = sum(outcome == "right" for outcome in ours.values())
    print(f"{len(families())} have a plan, {len(ours)} a tiny form, and {right} are right")
    both = list(divided.values()).count("right")
    print(f"{both} of {len(divided)} are right with sequence parallelism")
    assert not [pair for pair in (*ours.items(), *divided.items()) if pair[1].startswith("wrong")]
    assert {ours.get(family) for family in set(families()) & WITH_SPARE_PATTERNS} <= {"right"}
    assert len(ours) >= 0.9 * len(families())
    assert right >= 0.9 * len(ours)


if __name__ == "__main__":
    main([sweep])
