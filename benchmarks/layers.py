"""What `parallelize` costs on one rank: four layers of Llama-3-8B's width, eagerly, in bf16.

python benchmarks/layers.py
"""

import copy
import statistics
import time

import torch
import transformers

import distgemm as dg

VOCABULARY = 8192


def decode(model, tokens):
    with torch.no_grad():
        model(tokens[:, :1])


def prefill(model, tokens):
    with torch.no_grad():
        model(tokens[:, :2048])


def train(model, tokens):
    model(tokens, labels=tokens).loss.backward()


def seconds_for(step, model, tokens):
    torch.cuda.synchronize()
    start = time.perf_counter()
    step(model, tokens)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main():
    config = transformers.LlamaConfig(
        intermediate_size=14336, num_hidden_layers=4, num_key_value_heads=8, vocab_size=VOCABULARY
    )
    with dg.init() as group:
        with group.device:
            plain = transformers.LlamaForCausalLM(config).bfloat16()
            tokens = torch.randint(VOCABULARY, (1, 4096))
        models = plain, dg.nn.parallelize(copy.deepcopy(plain), group)
        for step, rounds in (decode, 90), (prefill, 15), (train, 12):
            times = [[seconds_for(step, model, tokens) for model in models] for _ in range(rounds)]
            before, after = map(statistics.median, zip(*times[rounds // 3 :], strict=True))
            figures = f"{before * 1e3:.2f} ms before, {after * 1e3:.2f} ms after"
            print(f"{step.__name__:8} {figures}: {after / before:.2f}x")


if __name__ == "__main__":
    main()
