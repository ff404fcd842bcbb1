"""Checks a sharded model under Trainer, accelerate and PEFT. Needs 2 ranks that torchrun starts."""

import contextlib
import copy
import os
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from torch.distributed.tensor import parallel
from transformers.distributed import DistributedConfig

import distgemm as dg
from tests.programs.models import assert_acts_like, pair, prompt, run_example, small
from tests.programs.operations import main
from tests.programs.sweep import tiny
from tests.programs.transformer import (
    assert_same_weights,
    close,
    counting,
    equal,
    shared_folder,
    spy,
    wait_for_all,
)
from tests.ranks import ROOT

with contextlib.suppress(ImportError):  # the cases that need them are skipped
    import accelerate
    import peft

LOAD = transformers.AutoModelForCausalLM.from_pretrained


def forget_accelerator():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def save_once(group, folder, *things):
    for thing in things if group.rank == 0 else ():
        thing.save_pretrained(folder)
    wait_for_all(group)
    return folder


def with_lora(model):
    torch.manual_seed(1)
    targets = ["q_proj", "o_proj"]
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    )


def lora(group, numbers):
    """Added before `parallelize`, after it, and between two calls of it."""
    plain = with_lora(small("llama")).to(group.device)
    before = dg.nn.parallelize(copy.deepcopy(plain), group)
    after = with_lora(pair("llama", group)[1])
    between = dg.nn.parallelize(with_lora(pair("llama", group)[1]), group)
    start = copy.deepcopy(plain)
    for index, model in enumerate([before, after, between]):
        plain = copy.deepcopy(start)
        peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(plain))
        assert_acts_like(model, plain, group)
        for each in model, plain:
            torch.optim.SGD(each.parameters(), 0.1, foreach=True).step()
        model.save_pretrained(
            folder := shared_folder(f"lora{index}"), is_main_process=not group.rank
        )
        wait_for_all(group)
        loaded = peft.PeftModel.from_pretrained(small("llama"), folder).to(group.device)
        close(loaded(prompt(group)).logits, plain(prompt(group)).logits)
    expected = before(prompt(group)).logits
    close(before.merge_and_unload()(prompt(group)).logits, expected)

    dora = peft.get_peft_model(
        small("llama"), peft.LoraConfig(target_modules=["q_proj"], use_dora=True)
    )
    with pytest.raises(TypeError, match="q_proj has an adapter other than plain LoRA"):
        dg.nn.parallelize(dora, group)


def lora_beside_fp8(group, numbers):
    """Adapters stay wide, and so does the head, even inside the user's own module."""
    config = peft.LoraConfig(
        target_modules=["q_proj", "o_proj", "lm_head"], init_lora_weights=False
    )
    plain = peft.get_peft_model(small("llama"), config).to(group.device)
    model = dg.nn.parallelize(copy.deepcopy(plain), group)
    dg.nn.quantize_weights(torch.nn.ModuleList([model]))
    scaled = [key for key in model.state_dict() if key.endswith("_scale_inv")]
    assert len(scaled) == 2 * 7
    with torch.no_grad():
        result, expected = (each(prompt(group)).logits for each in (model, plain))
    assert 0 < (result - expected).norm() < 0.15 * expected.norm()


def taking_over(group, numbers):
    group.mesh  # noqa: B018  # it starts torch.distributed
    own_gpu = {"LOCAL_RANK": str(group.device.index or 0)}  # transformers takes it for the GPU
    for family, changes in [("qwen3", {}), ("llama", {"tie_word_embeddings": True})]:
        plain = small(family, **changes).to(group.device)
        folder = save_once(group, shared_folder(f"taking_over_{family}"), plain)
        config = DistributedConfig(tp_size=group.size)
        with mock.patch.dict(os.environ, own_gpu):
            model = LOAD(folder, distributed_config=config, attn_implementation="eager")
        down = model.model.layers[0].mlp.down_proj
        weight = down.weight
        dg.nn.parallelize(model, group)
        assert down.weight is weight
        with spy("gemm_all_reduce") as reductions:
            model(prompt(group))
        assert reductions.call_count == 4
        for _ in range(2):
            assert_acts_like(model, plain, group)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)


def wrongly_sharded(group, numbers):
    """By transformers, by torch's styles, by ours, and by a plan for the rest."""
    group.mesh  # noqa: B018  # it starts torch.distributed
    for family, text in ("gemma3n_text", "mlp would take a wrong mean"), ("doge", "would fail"):
        folder = save_once(group, shared_folder(family), tiny(family))
        with mock.patch.dict(os.environ, {"LOCAL_RANK": str(group.device.index or 0)}):
            model = LOAD(folder, distributed_config=DistributedConfig(tp_size=group.size))
        with pytest.raises(ValueError, match=f"{text} .* load the model unsharded"):
            dg.nn.parallelize(model, group)

    def styled(family, styles, **options):
        plain = tiny(family).to(group.device)
        plan = {f"{name}_proj": styles.ColwiseParallel(**options) for name in ("gate", "up")}
        model, plan["down_proj"] = copy.deepcopy(plain), styles.RowwiseParallel()
        parallel.parallelize_module(model.model.layers[0].mlp, group.mesh, plan)
        return dg.nn.parallelize(model, group), plain

    for styles in parallel, dg.nn:
        assert_acts_like(*styled("llama", styles), group)
        assert_acts_like(*styled("llama", styles, use_local_output=False), group)
        with pytest.raises(ValueError, match=r"layers\.0\.mlp would take a wrong mean"):
            styled("gemma3n_text", styles)

    plain, model = pair("llama", group, num_key_value_heads=1)
    assert_acts_like(dg.nn.parallelize(model, group), plain, group)
    model = small("llama").to(group.device)
    parallel.parallelize_module(model, group.mesh, {"lm_head": parallel.ColwiseParallel()})
    with pytest.raises(ValueError, match=r"layers\.0\.mlp would fail"):
        dg.nn.parallelize(model, group, {"model.layers.0.mlp.up_proj": "colwise"})


def trainer(group, numbers):
    """One example is repeated, so that the order of the batches does not matter."""
    tokens = counting(9, "cpu")[0][:, 0]
    for rate in 0.0, 0.1:
        forget_accelerator()
        plain, model = pair("llama", group)
        settings = transformers.TrainingArguments(
            shared_folder("trainer"),
            max_steps=3,
            learning_rate=rate,
            optim="sgd",
            lr_scheduler_type="constant",
            gradient_accumulation_steps=2,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=group.device.type == "cpu",
        )
        dataset = [{"input_ids": tokens, "labels": tokens}] * 64
        result = transformers.Trainer(model, settings, train_dataset=dataset).train()

        optimizer, losses = torch.optim.SGD(plain.parameters(), rate), []
        for _ in range(3):
            optimizer.zero_grad()
            batch = tokens[None].to(group.device)
            losses.append(plain(batch, labels=batch).loss)
            losses[-1].backward()
            torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
            optimizer.step()
        assert_same_weights(model, plain, close if rate else equal)
        assert result.training_loss == pytest.approx(sum(losses).item() / 3, rel=1e-4)


def trainer_evaluates(group, numbers):
    """Each example counts once, though every rank sees it. The last batch is short."""
    forget_accelerator()
    (plain, model), rows = pair("llama", group), torch.arange(2, 58).view(8, 7)
    settings = transformers.TrainingArguments(
        shared_folder("trainer_evaluates"),
        per_device_eval_batch_size=3,
        disable_tqdm=True,
        use_cpu=group.device.type == "cpu",
    )
    runner = transformers.Trainer(model, settings)
    tokens = rows.to(group.device)
    expected = plain(tokens, labels=tokens)
    for _ in range(2):  # Trainer chooses its way to gather again after each
        result = runner.predict([{"input_ids": row, "labels": row} for row in rows])
        equal(torch.tensor(result.label_ids), rows)
        close(torch.tensor(result.predictions), expected.logits.cpu())
        assert result.metrics["test_loss"] == pytest.approx(expected.loss.item(), rel=1e-5)


def trainer_resumes(group, numbers):
    """With Trainer's default optimiser, whose saved state is that of the unsharded model."""
    dataset = [{"input_ids": row, "labels": row} for row in torch.arange(56).view(8, 7)]
    folder = shared_folder("trainer_resumes")

    def train(adapt, checkpoint=None):
        forget_accelerator()
        model = adapt(small("qwen3", num_hidden_layers=1, attention_dropout=0.1))
        dg.nn.parallelize(model.to(group.device), group, sequence_parallel=adapt is with_lora)
        settings = transformers.TrainingArguments(
            folder,
            max_steps=3,
            save_steps=2,
            learning_rate=0.01,
            per_device_train_batch_size=2,
            disable_tqdm=True,
            use_cpu=group.device.type == "cpu",
        )
        transformers.Trainer(model, settings, train_dataset=dataset).train(checkpoint)
        wait_for_all(group)
        return model

    for adapt in with_lora, lambda model: model:
        models = train(adapt), train(adapt, str(folder / "checkpoint-2"))
        close(*map(dg.nn.full_state_dict, models), rtol=0, atol=1e-6)
    state = torch.load(folder / "checkpoint-2" / "optimizer.pt")["state"]
    assert sum(each["exp_avg"].numel() for each in state.values()) == models[0].num_parameters()
    assert {type(each["exp_avg"]) for each in state.values()} == {torch.Tensor}


def trainer_loads_experts(group, numbers):
    """`save_pretrained` stores them under other keys. Nothing beats the first step's metric."""
    dataset = [{"input_ids": row, "labels": row} for row in torch.arange(28).view(4, 7)]
    folder = shared_folder("trainer_loads_experts")

    def train(checkpoint=None, **options):
        forget_accelerator()
        _, model = pair("mixtral", group, num_hidden_layers=1, num_local_experts=4)
        settings = transformers.TrainingArguments(
            folder,
            max_steps=2,
            save_steps=1,
            learning_rate=0.01,
            disable_tqdm=True,
            use_cpu=group.device.type == "cpu",
            **options,
        )
        data = {"train_dataset": dataset, "eval_dataset": dataset}
        runner = transformers.Trainer(model, settings, **data, compute_metrics=lambda _: {"m": 1})
        runner.train(checkpoint)
        wait_for_all(group)
        return dg.nn.full_state_dict(model)

    close(train(), train(str(folder / "checkpoint-1")), rtol=0, atol=1e-6)
    choice = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "m"}
    best = train(load_best_model_at_end=True, **choice)
    equal(best, LOAD(folder / "checkpoint-1").state_dict())


def accelerator(group, numbers):
    is_cpu = group.device.type == "cpu"
    # On GPUs accelerate itself refuses DTensors without this config.
    for config in [accelerate.ParallelismConfig(tp_size=group.size)] + [None] * is_cpu:
        forget_accelerator()
        plain, model = pair("llama", group)
        runner = accelerate.Accelerator(cpu=is_cpu, parallelism_config=config)
        wrapped, optimizer = runner.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        assert_same_weights(model, plain, equal)
        runner.backward(wrapped(prompt(group), labels=prompt(group)).loss)
        optimizer.step()
        plain(prompt(group), labels=prompt(group)).loss.backward()
        torch.optim.SGD(plain.parameters(), 0.1).step()
        assert_same_weights(model, plain)
        with pytest.raises(dg.MismatchError, match=r"ParallelismConfig\(tp_size=2\)"):
            wrapped(prompt(group) // (1 + group.rank))


def small_tokenizer():
    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(64)}, "w2")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{{ messages[0].content }}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)


def end_tokens_in_the_example(group, numbers):
    plain = small("llama")
    free = plain.generate(torch.tensor([[5, 6]]), max_new_tokens=8, do_sample=False)[0, 2:].tolist()
    assert len(free) == 8
    plain.generation_config.eos_token_id = [1, free[0]]
    folder = save_once(group, shared_folder("end_tokens"), plain, small_tokenizer())
    with mock.patch("builtins.print") as printed:
        run_example("generate", "w5 w6", "--model", folder, "--tokens", 8)
    assert group.rank or len(printed.call_args.args[0].split()) == 1


def fine_tuning(group, numbers):
    """The environment's PYTHIA is the downloaded model's folder. Otherwise a tiny one stands in."""
    forget_accelerator()
    base, text, folder = os.environ.get("PYTHIA"), ROOT / "README.md", shared_folder("tuned")
    if not base:
        base = save_once(group, shared_folder("base"), small("gpt_neox"), small_tokenizer())
    train, trainers = transformers.Trainer.train, []

    def keep(self):
        trainers.append(self)
        return train(self)

    with (
        mock.patch.object(transformers.Trainer, "train", keep),
        mock.patch.object(dg.Group, "close"),
    ):
        run_example("finetune", "--model", base, "--text", text, "--steps", 10, "--out", folder)
    wait_for_all(group)
    tokens = trainers[0].train_dataset[0]["input_ids"][None].to(group.device)
    loaded = LOAD(base, dtype=torch.float32).to(group.device)
    with torch.no_grad():
        untuned = loaded(tokens, labels=tokens)
        reloaded = peft.PeftModel.from_pretrained(loaded, folder)
        tuned = reloaded(tokens, labels=tokens)
        sharded = trainers[0].model.eval()(tokens).logits
        exact = reloaded.double()(tokens).logits
    assert tuned.loss < untuned.loss
    # Pythia magnifies fp32's rounding, so one process's own error is the measure.
    error, usual = ((logits - exact).abs().max() for logits in (sharded, tuned.logits))
    print(
        f"loss {untuned.loss:.2f} to {tuned.loss:.2f}; logits up to {exact.abs().max():.1e} "
        f"are off by {error:.1e}, and one process's by {usual:.1e}"
    )
    assert error < 4 * usual + 1e-6 * exact.abs().max()


CASES = [
    lora,
    lora_beside_fp8,
    taking_over,
    wrongly_sharded,
    trainer,
    trainer_evaluates,
    trainer_resumes,
    trainer_loads_experts,
    accelerator,
    end_tokens_in_the_example,
    fine_tuning,
]

if __name__ == "__main__":
    main(CASES)
