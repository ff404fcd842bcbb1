"""Checks `parallelize` and whole checkpoints, on 2 or 3 ranks."""

import copy
import logging.handlers
import os
import runpy
import sys
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor import DTensor

import distgemm as dg
from tests.programs.operations import main
from tests.programs.transformer import (
    Transformer,
    assert_same_gradients,
    close,
    counting,
    equal,
    loss_of,
    pair_of_models,
    rounds,
    shared_folder,
    wait_for_all,
    whole,
)
from tests.ranks import ROOT


def small(family, **changes):
    """A model with random weights that 1, 2, 3 or 6 ranks can share."""
    sizes = {
        "vocab_size": 64,
        "hidden_size": 96,
        "intermediate_size": 112,
        "num_hidden_layers": 2,
        "num_attention_heads": 12,
        "num_key_value_heads": 6,
        "head_dim": 8,
        "pad_token_id": 0,
        "eos_token_id": 1,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | changes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def prompt(group):
    return counting(9, group.device)[0].T.contiguous()


def pair(family, group, **changes):
    plain = small(family, **changes).to(group.device)
    return plain, dg.nn.parallelize(copy.deepcopy(plain), group)


def assert_acts_like(model, plain, group):
    tokens = prompt(group)
    results = [each(tokens, labels=tokens, use_cache=False) for each in (model, plain)]
    close(results[0].logits, results[1].logits)
    for result in results:
        result.loss.backward()
    assert_same_gradients(model, plain)
    with torch.no_grad():
        close(model(tokens).logits, results[1].logits)


def is_untouched(model):
    return all(type(parameter) is nn.Parameter for parameter in model.parameters())


def families(group, numbers):
    for family, changes in [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"num_key_value_heads": 1, "attention_bias": True}),
        ("qwen3", {}),
        ("phi3", {}),
        ("apertus", {}),  # whose plan forgets the activation's parameters
    ]:
        plain, model = pair(family, group, **changes)
        down = model.model.layers[1].mlp.down_proj
        assert type(down) is nn.Linear
        assert down.weight.to_local().shape[1] == group.split(112)[group.rank]
        assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
        model.gradient_checkpointing_enable()
        for _ in range(2):  # the second adds to the first
            assert_acts_like(model, plain, group)
        norms = [
            nn.utils.clip_grad_norm_(m.parameters(), 1.0, foreach=True) for m in (model, plain)
        ]
        close(whole(norms[0]), norms[1])
        options = {"max_new_tokens": 4, "do_sample": False}
        equal(*(m.eval().generate(prompt(group), **options) for m in (model, plain)))


def refusals(group, numbers):
    model = small("llama", tie_word_embeddings=True).to(group.device)
    mlp = {"model.layers.*.mlp.*_proj": "colwise_gather_output"}
    for kind, text, plan in [
        (ValueError, "unknown style 'diagonal'", mlp | {"lm_head": "diagonal"}),
        (ValueError, "'layers.*.mlp' matches no module", mlp | {"layers.*.mlp": "colwise"}),
        (ValueError, "both", mlp | {"model.layers.1.mlp.down_proj": "rowwise"}),
        (TypeError, "model.norm is LlamaRMSNorm", mlp | {"model.norm": "colwise"}),
        (ValueError, "lm_head shares a weight", {"lm_head": "colwise"}),
        (ValueError, "shards none of the parameters", {"lm_head": "colwise_gather_output"}),
        (ValueError, r"layers\.0\.mlp would fail", {"model.layers.0.mlp.up*": "colwise"}),
        (dg.MismatchError, "the model or the plan", {"model.layers.0.mlp.up*": "colwise_rep"}),
    ]:
        with pytest.raises(kind, match=text):
            dg.nn.parallelize(model, group, plan if group.rank == 1 else mlp)
    with pytest.raises(ValueError, match="has no base_model_tp_plan"):
        dg.nn.parallelize(nn.Sequential(), group)
    changed = copy.deepcopy(model)
    changed.model.layers[1].mlp.up_proj.weight.data[3, 5] += 1e-6 * (group.rank == 1)
    with pytest.raises(dg.MismatchError, match=r"1\.mlp\.up_proj\.weight differs .* rank 1"):
        dg.nn.parallelize(changed, group)
    assert is_untouched(model)
    assert is_untouched(changed)

    heads = {"hidden_size": 70, "num_attention_heads": 35, "num_key_value_heads": 7}
    for text, awkward in [
        ("k_proj, which has 7; .* work are 1, 7, 35", small("llama", **heads)),
        ("would cut an attention head", small("gpt_neox", **heads | {"head_dim": 2})),
        ("q_norm would fail", small("cohere", use_qk_norm=True)),
    ]:
        with pytest.raises(ValueError, match=text):
            dg.nn.parallelize(awkward, group)
        assert is_untouched(awkward)

    dg.nn.parallelize(model, group)
    assert model.resize_token_embeddings(60, pad_to_multiple_of=8) is model.model.embed_tokens
    for each in model, model.model:
        with pytest.raises(TypeError, match=r"resize_token_embeddings .* before dg\.nn\.parallel"):
            each.resize_token_embeddings(65)


def packed_weights(group, numbers):
    """The model's own code cuts their results in two, which is right only if they are packed."""
    plain = small("llama4_text", intermediate_size_mlp=112, num_local_experts=3)
    for parameter in plain.parameters():  # zero experts would hide mistakes
        parameter.data += 0.05 * torch.randn_like(parameter)
    model = dg.nn.parallelize(copy.deepcopy(plain.to(group.device)), group)
    assert_acts_like(model, plain, group)

    plain = small("phi3").to(group.device)
    model, gate = copy.deepcopy(plain), "model.layers.*.mlp.gate_up_proj"
    plan = {gate: "packed_colwise", "model.layers.*.mlp.down_proj": "rowwise"}
    with pytest.raises(ValueError, match="mlp would take a wrong chunk"):
        dg.nn.parallelize(model, group, plan | {gate: "colwise"})
    dg.nn.parallelize(model, group, plan)
    assert_acts_like(dg.nn.parallelize(model, group), plain, group)


def shared_modules(group, numbers):
    plain = small("llama", tie_word_embeddings=True).to(group.device)
    first, second = (layer.mlp for layer in plain.model.layers)
    second.up_proj, second.gate_proj.weight = first.up_proj, first.gate_proj.weight
    model = dg.nn.parallelize(copy.deepcopy(plain), group)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_acts_like(model, plain, group)
    base = dg.nn.parallelize(copy.deepcopy(plain.model), group)
    close(base(prompt(group)).last_hidden_state, plain.model(prompt(group)).last_hidden_state)


def shared_inputs(group, numbers):
    """q, k and v are one call, and so are gate and up, unless a hook may change one's weight."""
    plain, model = pair("qwen2", group, num_hidden_layers=1)
    assert_acts_like(model, plain, group)
    loss = model(prompt(group)).logits.sum()
    with rounds(group) as names:
        loss.backward()
    assert names.count("gemm_all_reduce") == 3  # the third is the head's

    attentions = [each.model.layers[0].self_attn for each in (model, plain)]
    x = torch.ones(1, 96, device=group.device)
    with torch.no_grad():
        attentions[0].q_proj(x)
        for attention in attentions:  # outside its block, a layer keeps nothing for another
            attention.k_proj.weight.mul_(2)
        close(attentions[0].k_proj(x), group.shard(attentions[1].k_proj(x), -1))
    for attention in attentions:
        attention.v_proj.register_forward_pre_hook(lambda module, arguments: arguments[0] * 3)
        attention.q_proj.register_forward_hook(lambda module, arguments, result: result + 1)
    for each in model, plain:
        each.zero_grad()
    assert_acts_like(model, plain, group)


def the_share_is_reported(group, numbers):
    handler = logging.handlers.BufferingHandler(10)
    logging.getLogger("distgemm").addHandler(handler)
    model = nn.Sequential(nn.Linear(4, 6, False), nn.Linear(6, 12, False))
    dg.nn.parallelize(model, group, {"0": "colwise_gather_output"})
    logging.getLogger("distgemm").removeHandler(handler)
    messages = [record.getMessage() for record in handler.buffer]
    assert ["25.0% of the 96 parameters" in text for text in messages] == [True] * (group.rank == 0)


def in_fp8(group, numbers):
    plain = small("llama", tie_word_embeddings=True, num_key_value_heads=1)
    plain = plain.to(group.device, torch.bfloat16)
    model = dg.nn.quantize_weights(dg.nn.parallelize(copy.deepcopy(plain), group))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.model.layers[0].self_attn.k_proj.weight.b.shape == (96, 8)
    with torch.inference_mode():
        result, expected = (each(prompt(group)).logits.float() for each in (model, plain))
    assert (result - expected).norm() < 0.1 * expected.norm()


def initialising(group, numbers):
    with torch.device("meta"):
        model = dg.nn.parallelize(small("llama"), group)
    model.to_empty(device=group.device)
    for parameter in model.parameters():
        parameter.detach().fill_(torch.nan)
    model.init_weights()
    for name, weight in dg.nn.full_state_dict(model).items():
        assert weight.isfinite().all(), name
        if weight.dim() == 2:
            assert float(weight.std()) == pytest.approx(0.02, rel=0.1), name
            assert weight.unique().numel() > 0.95 * weight.numel(), name


def sampling(group, numbers):
    plain, model = pair("llama", group)
    options = {"max_new_tokens": 12, "do_sample": True}
    torch.manual_seed(5)
    expected = plain.eval().generate(prompt(group), **options)
    torch.manual_seed(5 + group.rank)
    equal(model.eval().generate(prompt(group), **options), expected)
    draws = group.runtime.from_every_rank("a test", float(torch.rand((), device=group.device)))
    assert len(set(draws)) == group.size

    with torch.no_grad():
        tokens = model(prompt(group)).logits.softmax(-1).flatten(0, 1).multinomial(1)
        with pytest.raises(dg.MismatchError, match="same seed for sampling"):
            model(tokens)


def assert_trains_like(model, plain, group):
    batch = counting(7, group.device)
    plain.zero_grad()
    loss_of(plain, *batch).backward()
    loss_of(model, *batch, group).backward()
    assert_same_gradients(model, plain)


def state_dicts(group, numbers):
    plain, model = pair_of_models(group)
    wholes = plain.state_dict()
    close(dg.nn.full_state_dict(model), wholes, rtol=0, atol=0, check_device=False)
    assert {key: value.shape for key, value in model.state_dict().items()} == {
        key: value.shape for key, value in wholes.items()
    }
    for state in (wholes, model.state_dict()):
        fresh = Transformer(group).to(group.device)
        fresh.load_state_dict(state)
        assert_trains_like(fresh, plain, group)
        with torch.device("meta"):
            fresh = Transformer(group)
        fresh.load_state_dict(state, assign=True)
        assert_trains_like(fresh, plain, group)
    with pytest.raises(RuntimeError, match=r"size mismatch for output\.weight"):
        model.load_state_dict(wholes | {"output.weight": model.output.weight.to_local()})


def safetensors(group, numbers):
    plain, _ = pair_of_models(group)
    state, path = plain.state_dict(), shared_folder(f"rank{group.rank}.safetensors")
    with torch.device("meta"):
        model = Transformer(group)
    for text, broken in [
        ("output.bias is missing", {k: v for k, v in state.items() if k != "output.bias"}),
        ("extra is unexpected", state | {"extra": torch.ones(1)}),
        (r"output.weight has shape \(1, 1\)", state | {"output.weight": torch.ones(1, 1)}),
    ]:
        save_file(broken, path)
        with pytest.raises(ValueError, match=text):
            dg.nn.load_safetensors(model, path)
    with pytest.raises(FileNotFoundError, match="no safetensors file"):
        dg.nn.load_safetensors(model, shared_folder("absent"))
    assert all(parameter.is_meta for parameter in model.parameters())
    save_file(state, path)
    dg.nn.load_safetensors(model, path)
    assert_trains_like(model, plain, group)


def pretrained_folders(group, numbers):
    """`save_pretrained` renames or splits the weights of the last three."""
    experts = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
    for family, changes in [
        ("qwen3", {"tie_word_embeddings": True}),
        ("mixtral", experts),
        ("olmoe", experts),
        ("gpt_neox", {}),
    ]:
        (plain, model), folder = pair(family, group, **changes), shared_folder(family)
        model.save_pretrained(folder, max_shard_size="100KB")
        wait_for_all(group)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        equal(loaded.state_dict(), plain.state_dict(), check_device=False)

        with torch.device("meta"):
            model = dg.nn.parallelize(small(family, **changes), group)
        dg.nn.load_safetensors(model, folder)
        assert_acts_like(model, plain, group)
    state = dg.nn.full_state_dict(model)
    if group.rank == 0:  # one rank alone can save whole weights, or an unsharded model
        model.save_pretrained(shared_folder("alone"), state_dict=state)
    torch.manual_seed(0)
    dg.nn.parallelize(type(plain)(plain.config), group)
    if group.rank == 0:
        plain.save_pretrained(shared_folder("alone"))
    with torch.device("meta"):
        model = dg.nn.parallelize(small("gpt_neox", num_hidden_layers=1, vocab_size=9), group)
    with pytest.raises(ValueError, match=r"does not fit the model: .*layers\.1.* is unexpected"):
        dg.nn.load_safetensors(model, folder)


def unsaved_buffers(group, numbers):
    """Only the inner models can compute theirs. In Falcon, a parent fills its children's."""
    sizes = {"hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 1}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4)
    llava = transformers.LlavaConfig(vision_config=vision, text_config=small("gemma").config)
    mamba = {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_state": 4}
    for build, plan in [
        (lambda: transformers.LlavaForConditionalGeneration(copy.deepcopy(llava)), None),
        (lambda: small("falcon_h1", **mamba), {"model.embed_tokens": "embedding_rowwise"}),
    ]:
        torch.manual_seed(0)
        plain, folder = build(), shared_folder(f"buffers{group.rank}")
        folder.mkdir(exist_ok=True)
        save_file({k: v.clone() for k, v in plain.state_dict().items()}, folder / "all.safetensors")
        with torch.device("meta"):
            model = dg.nn.parallelize(build(), group, plan)
        dg.nn.load_safetensors(model, folder / "all.safetensors")
        close(dict(model.named_buffers()), dict(plain.named_buffers()), check_device=False)
        equal(dg.nn.full_state_dict(model), plain.state_dict())


def run_example(name, *arguments):
    path = ROOT / "examples" / f"{name}.py"
    with mock.patch.object(sys, "argv", [str(path), *map(str, arguments)]):
        runpy.run_path(str(path), run_name="__main__")


def the_generation_example(group, numbers):
    question = "What is the capital of France?"
    with mock.patch("builtins.print") as printed:
        run_example("generate", question, "--model", os.environ["SMOLLM"], "--tokens", 10)
    assert ["Paris" in call.args[0] for call in printed.call_args_list] == [True] * (not group.rank)


def smollm(group, numbers):
    """The environment's SMOLLM is the downloaded model's folder."""
    path = os.environ["SMOLLM"]
    tokens = transformers.AutoTokenizer.from_pretrained(path).apply_chat_template(
        [{"role": "user", "content": "Explain how matrices are multiplied."}],
        add_generation_prompt=True,
        return_tensors="pt",
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)

    @torch.inference_mode()
    def run():
        generated = model.generate(**tokens, min_new_tokens=32, max_new_tokens=32, do_sample=False)
        return generated, model(generated).logits

    expected = run() if group.rank == 0 else None
    dg.nn.parallelize(model, group)
    generated, logits = run()
    if expected:
        assert generated.equal(expected[0])
        torch.testing.assert_close(logits, expected[1], rtol=0, atol=1e-3)
        print(f"the logits differ by at most {(logits - expected[1]).abs().max():.1e}")


CASES = [
    families,
    refusals,
    packed_weights,
    shared_modules,
    shared_inputs,
    the_share_is_reported,
    in_fp8,
    initialising,
    sampling,
    state_dicts,
    safetensors,
    pretrained_folders,
    unsaved_buffers,
]

if __name__ == "__main__":
    main([*CASES, smollm, the_generation_example])
