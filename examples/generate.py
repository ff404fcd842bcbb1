"""Generates text with a Hugging Face model whose layers are divided over the ranks.

    distgemm run -n 3 examples/generate.py "Why is the sky blue?"
    torchrun --nproc-per-node 3 examples/generate.py "Why is the sky blue?"

The default model has 3 key-value heads, so it takes 1 or 3 ranks. Needs `transformers`.
"""

import argparse
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import distgemm as dg


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate text with a tensor-parallel model.")
    parser.add_argument("prompt", nargs="?", default="Explain how matrices are multiplied.")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--sample", action="store_true", help="instead of greedy decoding")
    arguments = parser.parse_args()
    folder = arguments.model
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.jinja", "*.safetensors"])

    with dg.init() as group:
        # Built without memory, so that no rank ever holds more than its own part of the weights.
        dtype = torch.bfloat16 if group.device.type == "cuda" else torch.float32
        with torch.device("meta"):
            config = AutoConfig.from_pretrained(folder)
            model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        dg.nn.parallelize(model, group)
        dg.nn.load_safetensors(model, folder)
        if Path(folder, "generation_config.json").exists():
            model.generation_config = GenerationConfig.from_pretrained(folder)

        tokenizer = AutoTokenizer.from_pretrained(folder)
        chat = [{"role": "user", "content": arguments.prompt}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        ).to(group.device)
        tokens = model.eval().generate(
            **prompt, max_new_tokens=arguments.tokens, do_sample=arguments.sample
        )
        if group.rank == 0:
            answer = tokens[0, prompt["input_ids"].shape[1] :]
            print(tokenizer.decode(answer, skip_special_tokens=True))


if __name__ == "__main__":
    main()
