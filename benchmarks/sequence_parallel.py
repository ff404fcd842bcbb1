"""A wide Llama's training step with sequence parallelism: `parallelize` against torch's styles.

    distgemm run -n 2 benchmarks/sequence_parallel.py

torch's styles run twice. First they use the mesh's own collectives, which go through sockets where
ranks share a GPU. Then they use distgemm's plain collectives, which overlap nothing but take the
same link as the fused ones. The speed-up is against the faster of the two.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from transformers import LlamaConfig, LlamaForCausalLM

import distgemm as dg
from distgemm import functional

Step = Callable[[], torch.Tensor]


def torchs_plan() -> dict[str, parallel.ParallelStyle]:
    """torchtitan's plan. The tokens stay a DTensor, so that transformers sees the whole length."""
    tokens: dict[str, Any] = {"output_layouts": Shard(1), "use_local_output": False}
    layer = {
        "*layernorm": parallel.SequenceParallel(),
        "self_attn": parallel.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": Shard(1)},
            desired_input_kwarg_layouts={"hidden_states": Replicate()},
        ),
        "self_attn.[qkv]_proj": parallel.ColwiseParallel(),
        "self_attn.o_proj": parallel.RowwiseParallel(**tokens),
        "mlp": parallel.PrepareModuleInput(
            input_layouts=Shard(1), desired_input_layouts=Replicate()
        ),
        "mlp.gate_proj": parallel.ColwiseParallel(),
        "mlp.up_proj": parallel.ColwiseParallel(),
        "mlp.down_proj": parallel.RowwiseParallel(**tokens),
    }
    return {
        "model.embed_tokens": parallel.RowwiseParallel(input_layouts=Replicate(), **tokens),
        **{f"model.layers.*.{name}": style for name, style in layer.items()},
        "model.norm": parallel.SequenceParallel(),
        "lm_head": parallel.ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    }


def replace_collectives(library: torch.library.Library, group: dg.Group) -> None:
    """Puts distgemm's plain collectives under DTensor."""

    def all_reduce(x: torch.Tensor, operation: str, _: str) -> torch.Tensor:
        if operation == "sum":
            return functional.all_reduce(x.detach(), group)  # type: ignore[no-any-return]
        return functional.all_gather(x.detach()[None], group).amax(0)  # the loss's maximum

    def all_gather(x: torch.Tensor, *_: object) -> torch.Tensor:
        return functional.all_gather(x.detach(), group)

    def reduce_scatter(x: torch.Tensor, *_: object) -> torch.Tensor:
        return functional.reduce_scatter(x.detach(), group)

    key = group.device.type.upper()
    library.impl("all_reduce", all_reduce, key)
    library.impl("all_gather_into_tensor", all_gather, key)
    library.impl("reduce_scatter_tensor", reduce_scatter, key)


def steps_of(plain: LlamaForCausalLM, tokens: torch.Tensor, group: dg.Group) -> tuple[Step, Step]:
    """Ours and torch's. Both take the loss on shards of the vocabulary."""
    theirs = parallel.parallelize_module(
        copy.deepcopy(plain), group.mesh, torchs_plan(), src_data_rank=None
    )
    ours = dg.nn.parallelize(plain, group, sequence_parallel=True)
    # With a rate of 0 every step does the same work, and the losses can be compared.
    optimizers = [torch.optim.AdamW(model.parameters(), 0, fused=True) for model in (ours, theirs)]
    targets = F.pad(tokens[:, 1:], (0, 1), value=-100).flatten()

    def our_step() -> torch.Tensor:
        optimizers[0].zero_grad()
        loss: torch.Tensor = ours(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizers[0].step()
        return loss.detach()

    def their_step() -> torch.Tensor:
        optimizers[1].zero_grad()
        logits = theirs(tokens, use_cache=False).logits
        with parallel.loss_parallel():
            loss = F.cross_entropy(logits.float().flatten(0, 1), targets)
            loss.backward()
        optimizers[1].step()
        assert isinstance(loss, DTensor)
        return loss.detach().to_local()

    return our_step, their_step


def measure(step: Step, repeats: int, group: dg.Group) -> dict[str, float]:
    """The median of the slowest rank's times, after one step that is not timed."""
    times = []
    for _ in range(1 + repeats):
        group.runtime.from_every_rank("a step", 0)
        start = time.perf_counter()
        loss = float(step())  # which waits for the GPU
        times.append(max(group.runtime.from_every_rank("a time", time.perf_counter() - start)))
    return {"ms": round(1e3 * statistics.median(times[1:]), 2), "loss": round(loss, 4)}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a sequence-parallel training step.")
    parser.add_argument("--hidden", type=int, default=4096, help="a multiple of 512")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=10)
    arguments = parser.parse_args()
    config = LlamaConfig(
        hidden_size=arguments.hidden,
        intermediate_size=arguments.hidden * 7 // 2,
        num_hidden_layers=arguments.layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=8192,
    )
    with dg.init(timeout=60) as group:
        torch.manual_seed(0)
        with group.device:
            plain = LlamaForCausalLM(config).bfloat16()
            tokens = torch.randint(config.vocab_size, (1, arguments.tokens))
        ours, theirs = steps_of(plain, tokens, group)
        own = "NCCL" if group.device.type == "cuda" else "gloo"
        results = {"distgemm": measure(ours, arguments.repeats, group)}
        results[f"torch's styles over {own}"] = measure(theirs, 2, group)
        library = torch.library.Library("_c10d_functional", "IMPL")  # type: ignore[no-untyped-call]
        replace_collectives(library, group)
        plan_of_ours = group.last_plan
        results["torch's styles over distgemm's plain collectives"] = measure(
            theirs, arguments.repeats, group
        )
        if group.last_plan is plan_of_ours:
            raise SystemExit("this release of torch did not use the replaced collectives")
        first, *others = results.values()
        if any(abs(other["loss"] - first["loss"]) > 0.01 for other in others):
            raise SystemExit(f"the losses differ: {results}")
        speedup = round(min(other["ms"] for other in others) / first["ms"], 3)
        if group.rank == 0:
            for name, result in results.items():
                print(f"{name:50} {result['ms']:8.2f} ms")
            print(f"speed-up {speedup:.2f}")


if __name__ == "__main__":
    main()
