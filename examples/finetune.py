"""Fine-tunes a Hugging Face model with Trainer and LoRA, its layers divided over the ranks.

    torchrun --nproc-per-node 2 examples/finetune.py --out tuned

The folder then holds an ordinary adapter, which one process can load. Needs `transformers`,
`accelerate` and `peft`.
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import distgemm as dg

LENGTH = 32


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a tensor-parallel model with LoRA.")
    parser.add_argument("--model", default="EleutherAI/pythia-70m", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__), help="a file to learn")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--out", required=True, help="the folder for the adapter")
    arguments = parser.parse_args()

    with dg.init() as group:
        tokens = AutoTokenizer.from_pretrained(arguments.model)(arguments.text.read_text())
        pieces = torch.tensor(tokens["input_ids"]).unfold(0, LENGTH, LENGTH)
        dataset = [{"input_ids": piece, "labels": piece} for piece in pieces]

        torch.manual_seed(0)  # every rank must draw the same adapters
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        model = get_peft_model(
            model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        )
        dg.nn.parallelize(model, group).to(group.device)

        settings = TrainingArguments(
            arguments.out,
            max_steps=arguments.steps,
            per_device_train_batch_size=4,
            learning_rate=1e-3,
            logging_steps=5,
            save_strategy="no",
            use_cpu=group.device.type == "cpu",
        )
        Trainer(model, settings, train_dataset=dataset).train()
        model.save_pretrained(arguments.out, is_main_process=group.rank == 0)


if __name__ == "__main__":
    main()
