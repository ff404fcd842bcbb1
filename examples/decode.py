"""Decodes a Llama-like Hugging Face model from one CUDA graph, with the residual and norm fused.

    distgemm run -n 3 examples/decode.py --prompt "The capital of France is"

Each of a layer's two row-parallel GEMMs is one call that also sums over the ranks, adds the
residual and takes the next RMS norm. The ranks must divide the model's key heads. On CPU ranks the
same step runs without a graph.
"""

import argparse
import time

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import distgemm as dg

MODEL_TYPES = ("llama", "mistral", "qwen2")


class Layer:
    """This rank's heads and features of one decoder layer, with their cache."""

    def __init__(self, layer, next_norm, group: dg.Group, length: int) -> None:
        def columns(*linears):
            weights = [group.shard(linear.weight).clone().T for linear in linears]
            return weights, [
                each.bias if each.bias is None else group.shard(each.bias) for each in linears
            ]

        def rows(linear, norm):
            terms = {"bias": linear.bias, "rms_norm": norm.weight, "eps": norm.variance_epsilon}
            return group.shard(linear.weight, 1).contiguous().T, terms

        attention, mlp, self.group = layer.self_attn, layer.mlp, group
        self.qkv = columns(attention.q_proj, attention.k_proj, attention.v_proj)
        self.gate_up = columns(mlp.gate_proj, mlp.up_proj)
        self.output = rows(attention.o_proj, layer.post_attention_layernorm)
        self.down = rows(mlp.down_proj, next_norm)
        self.head_size, keys = attention.head_dim, self.qkv[0][1]
        self.cache = keys.new_zeros(2, 1, keys.shape[1] // self.head_size, length, self.head_size)

    def __call__(self, normed, residual, position, angles, mask):
        projected = dg.gemm(normed, self.qkv[0], bias=self.qkv[1])
        q, k, v = (part.view(1, -1, 1, self.head_size) for part in projected)
        q, k = apply_rotary_pos_emb(q, k, *angles)
        self.cache.index_copy_(3, position, torch.stack([k, v]))
        heads = F.scaled_dot_product_attention(q, *self.cache, mask, enable_gqa=True)
        normed, residual = self.reduce(heads.reshape(1, -1), residual, *self.output)
        hidden = dg.gemm(normed, self.gate_up[0], bias=self.gate_up[1], activation="swiglu")
        return self.reduce(hidden, residual, *self.down)

    def reduce(self, x, residual, weight, terms):
        return dg.gemm_all_reduce(x, weight, self.group, c=residual, **terms)


class Decoder:
    """All its state is on the device, so a replay of `step` takes the next token."""

    def __init__(self, model, group: dg.Group, prompt: list[int], new_tokens: int) -> None:
        config, body, length = model.config, model.model, len(prompt) + new_tokens
        if config.model_type not in MODEL_TYPES or config.hidden_act != "silu":
            raise ValueError(f"this example takes the model types {MODEL_TYPES}, with silu")
        if config.num_key_value_heads % group.size:
            raise ValueError(
                f"{group.size} ranks cannot share {config.num_key_value_heads} key heads"
            )
        if length > (getattr(config, "sliding_window", None) or length):
            raise ValueError(f"this example decodes at most {config.sliding_window} tokens")
        self.first_norm, *norms = [layer.input_layernorm for layer in body.layers] + [body.norm]
        self.layers = [Layer(*pair, group, length) for pair in zip(body.layers, norms, strict=True)]
        self.embed, self.rotary, self.head = (
            body.embed_tokens,
            body.rotary_emb,
            model.lm_head.weight.T,
        )
        self.tokens = torch.tensor(prompt + [-1] * new_tokens, device=group.device)
        self.places = torch.arange(length, device=group.device)
        self.position = self.places.new_zeros(1)

    def step(self) -> None:
        residual = self.embed(self.tokens[self.position])
        normed, angles = self.first_norm(residual), self.rotary(residual, self.position[None])
        mask = (self.places <= self.position)[None]
        for layer in self.layers:
            normed, residual = layer(normed, residual, self.position, angles, mask)
        self.position += 1
        # All ranks have the same bits, and so choose the same token. The prompt's own stay.
        known, chosen = self.tokens[self.position], dg.gemm(normed, self.head).argmax(-1)
        self.tokens.index_copy_(0, self.position, known.where(known >= 0, chosen))


@torch.no_grad()
def decode(model, group: dg.Group, prompt: list[int], new_tokens: int) -> tuple[list[int], float]:
    """Returns the tokens, and the seconds that each took."""
    decoder = Decoder(model, group, prompt, new_tokens)
    step, steps = decoder.step, len(decoder.tokens) - 2
    step()  # compiles the kernels
    if group.device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            step()
        step = graph.replay
    start = time.perf_counter()
    for _ in range(steps):
        step()
    group.synchronize()
    return decoder.tokens.tolist(), (time.perf_counter() - start) / max(1, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=32)
    arguments = parser.parse_args()
    with dg.init() as group:
        dtype = torch.bfloat16 if group.device.type == "cuda" else torch.float32
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(group.device)
        tokens, seconds = decode(model, group, tokenizer.encode(arguments.prompt), arguments.tokens)
        if group.rank == 0:
            print(tokenizer.decode(tokens))
            print(f"{seconds * 1e3:.2f} ms a token; {group.last_plan}")


if __name__ == "__main__":
    main()
