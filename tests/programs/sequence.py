"""Checks `parallelize(sequence_parallel=True)` against the unsharded model, on 2, 3 or 4 ranks."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

import distgemm as dg
from distgemm import functional
from distgemm.nn import randomness
from tests.programs.models import small
from tests.programs.operations import main
from tests.programs.transformer import assert_same_gradients, close, counting, equal, rounds, spy

FAMILIES = ["llama", "qwen3", "gemma2", "mistral", "phi3"]
NEMOTRON_PLAN = {  # older releases of transformers have none
    **{f"layers.*.self_attn.{name}_proj": "colwise" for name in "qkv"},
    "layers.*.self_attn.o_proj": "rowwise",
    "layers.*.mlp.up_proj": "colwise",
    "layers.*.mlp.down_proj": "rowwise",
}


def pair(family, group, **changes):
    plain = small(family, **changes).to(group.device)
    return plain, dg.nn.parallelize(copy.deepcopy(plain), group, sequence_parallel=True)


def batch(length, group):
    return counting(length, group.device)[0].T.contiguous()


def assert_same_step(model, plain, tokens):
    """The targets are given as they are, so that a single token has a loss too."""
    options = {"labels": tokens, "shift_labels": (tokens + 3).where(tokens != 5, -100)}
    results = [each(tokens, **options, use_cache=False) for each in (model, plain)]
    for each, result in zip((model, plain), results, strict=True):
        each.zero_grad()
        result.loss.backward()
    close(results[0].loss, results[1].loss)
    close(results[0].logits.detach(), results[1].logits)
    assert_same_gradients(model, plain)


def families(group, numbers):
    for family in FAMILIES:
        plain, model = pair(family, group)
        for length in 1, 7, 64:
            tokens = batch(length, group)
            assert_same_step(model.train(), plain.train(), tokens)
            options = {"max_new_tokens": 3, "do_sample": False}
            equal(*(each.eval().generate(tokens, **options) for each in (model, plain)))


def other_layers(group, numbers):
    """A norm by another name, a block that drops the batch, and a layer's second input."""
    gemma = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,  # before which the decoder would drop unwanted tokens
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "global_head_dim": 8,
        "vocab_size_per_layer_input": 64,
        "hidden_size_per_layer_input": 16,
    }
    for family, changes in [
        ("nemotron", {"base_model_tp_plan": NEMOTRON_PLAN}),
        ("llama4_text", {"intermediate_size_mlp": 112, "num_local_experts": 3}),
        ("gemma4_text", gemma),
    ]:
        plain, model = pair(family, group, **changes)
        assert_same_step(model, plain, batch(7, group))
        with torch.no_grad():
            for tokens in batch(1, group), batch(3, group):
                close(*(each.eval()(tokens, logits_to_keep=1).logits for each in (model, plain)))


def beside_images(group, numbers):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, num_hidden_layers=1, image_size=4, patch_size=2)
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=small("llama").config,
        image_token_index=63,
        vision_feature_layer=-1,
    )
    plain = transformers.LlavaForConditionalGeneration(config).to(group.device)
    model = dg.nn.parallelize(copy.deepcopy(plain), group, sequence_parallel=True)
    tokens, images = batch(7, group) % 63, torch.randn(2, 3, 4, 4).to(group.device)
    tokens[:, 1:5] = 63
    losses = [each(tokens, pixel_values=images, labels=tokens).loss for each in (model, plain)]
    close(*losses)
    for loss in losses:
        loss.backward()
    assert_same_gradients(model, plain)
    with torch.device("meta"):
        deep = transformers.Qwen3VLForConditionalGeneration(transformers.Qwen3VLConfig())
    with pytest.raises(ValueError, match="deepstack_visual_embeds"):
        dg.nn.parallelize(deep, group, {"lm_head": "colwise_gather_output"}, sequence_parallel=True)


def operations(group, numbers):
    """Each of the four blocks gathers once and scatters once, and the head gathers."""
    _, model = pair("llama", group)
    tokens, plans = batch(7, group), []
    for block in model.model.layers[0].mlp, model.lm_head:
        block.register_forward_hook(lambda *_: plans.append(group.last_plan))
    with (
        spy("all_gather_gemm") as gathers,
        spy("gemm_reduce_scatter") as scatters,
        spy("gemm_all_reduce") as reductions,
        spy("all_gather") as copies,
    ):
        result = model(tokens, labels=tokens)
        assert [len(call.args[1]) for call in gathers.call_args_list] == [3, 2, 3, 2, 1]
        assert gathers.call_args_list[1].kwargs["activation"] == "swiglu"
        assert (scatters.call_count, reductions.call_count) == (4, 0)
        assert [call.args[0].shape for call in copies.call_args_list] == [(1, 2, tokens.numel())]
        assert result.logits.shape == (2, 7, 64)
    assert [plan.collective for plan in plans] == ["scatter", "gather"]
    with torch.no_grad(), rounds(group) as names:
        model.eval()(tokens[:, :1])
    assert [name for name in names if "gemm" in name] == ["gemm_all_reduce"] * 4


def capped_logits_stay_divided(group, numbers):
    _, model = pair("gemma2", group)
    with spy("all_gather") as copies:
        model(batch(7, group), labels=batch(7, group))
    assert copies.call_count == 1


def usual_outputs(group, numbers):
    plain, model = pair("gemma2", group)
    tokens = batch(7, group)
    extras = {"output_hidden_states": True, "output_attentions": True}
    results = [each(tokens, **extras) for each in (model, plain)]
    close(results[0].attentions, results[1].attentions)
    assert {type(x) for x in (results[0].logits, *results[0].hidden_states)} == {torch.Tensor}
    close(results[0].hidden_states, results[1].hidden_states)
    for extras in {"output_hidden_states": [1]}, {"output_hidden_states": True}:
        options = extras | {"tie_last_hidden_states": False}  # so that the last norm's is not one
        close(*(each(tokens, **options).hidden_states for each in (model, plain)))
    close(model.model(tokens).last_hidden_state, plain.model(tokens).last_hidden_state)
    close(*(each(tokens, logits_to_keep=2).logits for each in (model, plain)))
    for each in model, plain:  # a loss that uses other outputs too
        result = each(tokens, labels=tokens, num_items_in_batch=9, output_attentions=True)
        (result.loss + result.logits.square().mean() + result.attentions[1].std()).backward()
    assert_same_gradients(model, plain)
    if group.device.type == "cpu":  # on a GPU it is an assertion that ends the process
        with pytest.raises(RuntimeError, match="outside the vocabulary"):
            model(tokens, labels=tokens + 64)
    with pytest.raises(ValueError, match="needs a transformers model"):
        dg.nn.parallelize(
            nn.Sequential(nn.Linear(4, 4)), group, {"0": "colwise"}, sequence_parallel=True
        )


def ways_to_run(group, numbers):
    for reentrant in False, True:
        plain, model = pair("qwen3", group)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_same_step(copy.deepcopy(model), plain, batch(7, group))


def custom_functions(group, numbers):
    """torch puts one around each module that has a backward hook."""
    plain, model = pair("qwen3", group)
    for module in model.model.layers[1].self_attn.k_proj, model.model.norm, model.lm_head:
        module.register_full_backward_hook(lambda *_: None)
    for length in 1, 7:
        assert_same_step(model, plain, batch(length, group))


def logits_used_later(group, numbers):
    """A hook gathers nothing, and a first look in inference mode keeps their graph."""
    (plain, model), tokens, grads = pair("llama", group), batch(7, group), []
    for each in model, plain:
        logits = each(tokens, labels=tokens).logits
        with spy("all_gather") as copies:
            logits.register_hook(grads.append)
        assert not copies.called
        with torch.inference_mode():
            logits.argmax(-1)
        logits.square().mean().backward()
    close(*grads)
    assert_same_gradients(model, plain)


def gradient_of_the_logits(group, numbers):
    """That of the loss is part of it, although the loss never saw the whole logits."""
    (plain, model), tokens, found = pair("gemma2", group), batch(7, group), []
    for each in model, plain:
        result = each(tokens, labels=tokens)
        result.logits.register_hook(lambda grad: grad.flip(-1))
        result.logits.retain_grad()
        result.loss.backward(retain_graph=True)
        (result.loss + result.logits.square().mean()).backward()
        found.append(result.logits.grad)
    close(*found)
    assert_same_gradients(model, plain)


def logits_read_from_cpp(group, numbers):
    (plain, model), tokens, found = pair("llama", group), batch(7, group), []
    for each in model, plain:
        logits = each(tokens, labels=tokens).logits
        found.append(torch.as_tensor(logits, dtype=torch.float64))
        (found[-1].square().mean() + logits.sin().mean()).backward()
        with torch.inference_mode():
            close(torch.asarray(each(tokens, labels=tokens).logits, copy=True), found[-1].float())
    close(*found)
    assert_same_gradients(model, plain)


def divided_after_a_step(group, numbers):
    plain = small("llama").to(group.device)
    model = copy.deepcopy(plain)
    for divides in False, True:
        dg.nn.parallelize(model, group, sequence_parallel=divides)
        assert_same_step(model, plain, batch(7, group))


def lora(group, numbers):
    import peft

    config = peft.LoraConfig(
        target_modules=["q_proj", "o_proj"], modules_to_save=["norm"], init_lora_weights=False
    )
    plain = peft.get_peft_model(small("llama"), config).to(group.device)
    model = dg.nn.parallelize(copy.deepcopy(plain), group, sequence_parallel=True)
    assert_same_step(model, plain, batch(7, group))


def compiled(group, numbers):
    plain, model = pair("llama", group, num_hidden_layers=1)
    model.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    for length in 2 * group.size, 2 * group.size + 1:
        assert_same_step(model, plain, batch(length, group))


def dropout(group, numbers):
    def masks(family, divides, seed, **changes):
        """For each dropout of a forward pass, whether the ranks' masks agree."""
        plain = small(family, num_hidden_layers=1, attention_dropout=0.5, **changes)
        model = dg.nn.parallelize(plain.to(group.device), group, sequence_parallel=divides)
        tokens, drop = batch(2 * group.size, group), nn.functional.dropout
        agreements, grads = [], []

        def record(x, *arguments, **keywords):
            mask = drop(torch.ones(x.shape, device=x.device), *arguments, **keywords)
            every = functional.all_gather(mask[None], group)
            if not mask.eq(1).all():
                agreements.append(bool((every == every[0]).all()))
            return x * mask

        torch.manual_seed(seed)
        with mock.patch.object(nn.functional, "dropout", record):
            model(tokens)
        for checkpointed in False, True:
            if checkpointed:
                model.gradient_checkpointing_enable()
            torch.manual_seed(seed)
            model.zero_grad()
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            grads.append([parameter.grad.to_local() for parameter in model.parameters()])
        close(*grads)
        replicas = functional.all_gather(model.model.norm.weight.grad.to_local()[None], group)
        close(replicas, replicas[:1].expand_as(replicas))
        draws = group.runtime.from_every_rank("a test", float(torch.rand((), device=group.device)))
        assert len(set(draws)) == len(set(group.runtime.from_every_rank("a test", seed)))
        return agreements

    for divides, seed in itertools.product((True, False), (3, 3 + group.rank)):
        assert masks("llama", divides, seed) == [False]
        # Every rank runs all of Phi-3's heads. Then it has its own tokens, or all of them.
        assert masks("phi3", divides, seed, resid_pdrop=0.5) == [True, not divides, not divides]
        # This attention drops from its own heads, and then from the sum of all.
        assert masks("starcoder2", divides, seed, residual_dropout=0.5) == [False, True, True]


def compiled_dropout(group, numbers):
    """`aot_eager` draws as eager code does, whose masks `dropout` checks."""

    def step(model):
        torch.manual_seed(3 + group.rank)
        model.zero_grad()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        return [loss.detach(), *(parameter.grad.to_local() for parameter in model.parameters())]

    tokens = batch(2 * group.size, group)
    for family, divides, rates in [
        ("llama", False, {"attention_dropout": 0.5}),
        ("phi3", False, {"resid_pdrop": 0.5}),
        ("phi3", True, {"resid_pdrop": 0.5}),
        ("llama", True, {"attention_dropout": 0.5}),
    ]:
        plain = small(family, num_hidden_layers=1, **rates).to(group.device)
        model = dg.nn.parallelize(plain, group, sequence_parallel=divides)
        expected = step(model)
        with (
            mock.patch.object(randomness, "_is_capturing", return_value=True),
            pytest.raises(
                RuntimeError, match=r"CUDA graph cannot reseed .* dropout and noise to 0"
            ),
        ):
            step(model)
        part = model.model.layers[0] if divides else model
        torch.compiler.reset()
        part.compile(fullgraph=True, backend="aot_eager")
        with pytest.raises(torch._dynamo.exc.Unsupported, match="without fullgraph=True"):
            step(model)
        part.compile(backend="aot_eager")
        close(step(model), expected)


def saved_bytes(model, tokens):
    saved = {}

    def count(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        result = model(tokens, labels=tokens, use_cache=False)
    assert result.loss.isfinite()
    for weight in model.parameters():
        saved.pop(getattr(weight, "_local_tensor", weight).untyped_storage().data_ptr(), None)
    return sum(saved.values())


def memory(group, numbers):
    sizes = {"hidden_size": 256, "intermediate_size": 896, "vocab_size": 512, "head_dim": 16}
    plain, model = pair("llama", group, **sizes, num_attention_heads=16, num_key_value_heads=4)
    share = saved_bytes(model, batch(32, group)) / saved_bytes(plain, batch(32, group))
    print(f"a rank saves {share:.3f} of one process's activations")
    assert share <= 1.2 / group.size


CASES = [
    families,
    other_layers,
    beside_images,
    operations,
    capped_logits_stay_divided,
    usual_outputs,
    ways_to_run,
    custom_functions,
    logits_used_later,
    gradient_of_the_logits,
    logits_read_from_cpp,
    divided_after_a_step,
    lora,
    compiled,
    dropout,
    compiled_dropout,
]

if __name__ == "__main__":
    main([*CASES, memory])
