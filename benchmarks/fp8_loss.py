"""Trains a small transformer on Python's own manual in bf16 and in FP8, and compares the losses.

python -m distgemm run -n 2 benchmarks/fp8_loss.py --out curves.csv [--plot curves.png]

With each seed, all precisions get the same first weights and the same batches of bytes. Any small
change can move one run's loss by a percent or so, so the curves are means over the seeds.
"""

import argparse
import csv
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from fp8_kernels import Linear, compile_ahead
from torch import nn

import distgemm as dg

HEAD_SIZE, LENGTH, LAYERS = 64, 128, 2
LAST_STEPS = 50  # whose mean is the final loss


class Block(nn.Module):
    """Takes `[this rank's positions, batch, hidden]`."""

    def __init__(self, hidden, group):
        super().__init__()
        options = {"bias": False, "group": group, "sequence_parallel": True, "sequence_dim": 0}
        self.norms = nn.ModuleList(nn.RMSNorm(hidden) for _ in range(2))
        self.qkv = dg.nn.ColumnParallelLinear(hidden, [hidden] * 3, **options)
        self.output = dg.nn.RowParallelLinear(hidden, hidden, **options)
        self.mlp = dg.nn.GatedMLP(hidden, 3 * hidden, **options)

    def forward(self, x):
        parts = self.qkv(self.norms[0](x))
        q, k, v = (part.unflatten(-1, (-1, HEAD_SIZE)).permute(1, 2, 0, 3) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.output(attended.permute(2, 0, 1, 3).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Transformer(nn.Module):
    def __init__(self, hidden, group):
        super().__init__()
        self.of_bytes, self.of_positions = nn.Embedding(256, hidden), nn.Embedding(LENGTH, hidden)
        self.blocks = nn.Sequential(*(Block(hidden, group) for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.RMSNorm(hidden), nn.Linear(hidden, 256))
        dg.nn.sum_gradients(self, group)

    def forward(self, tokens, positions):
        return self.head(self.blocks(self.of_bytes(tokens) + self.of_positions(positions)))


def captured(function):
    """So small a model would otherwise wait for the host."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
        function()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        function()
    return graph.replay


def linears_of(hidden, ranks):
    own = hidden // ranks
    attention = [Linear(hidden, (own,) * 3, True), Linear(own, (hidden,), False)]
    return [
        *attention,
        Linear(hidden, (3 * own,) * 2, True, True),
        Linear(3 * own, (hidden,), False),
    ]


def losses(scaling, seed, text, group, options):
    torch.manual_seed(seed)
    model = Transformer(options.hidden, group).to(group.device)
    if scaling != "bf16":
        dg.nn.train_in_fp8(model, scaling)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1e-3, options.steps, pct_start=0.1, cycle_momentum=False
    )
    positions = group.shard(torch.arange(LENGTH, device=group.device))[:, None]
    batches = torch.randint(len(text) - LENGTH, (options.steps, options.batch)).to(text.device)
    starts, loss, history = batches[0].clone(), torch.zeros((), device=text.device), []

    def find_gradients():
        optimizer.zero_grad()
        with torch.autocast(group.device.type, torch.bfloat16, cache_enabled=False):
            logits = model(text[starts + positions], positions)
        targets = text[starts + positions + 1].flatten()
        total = F.cross_entropy(logits.float().flatten(0, 1), targets, reduction="sum")
        (mean := total / (LENGTH * options.batch)).backward()
        loss.copy_(mean.detach())

    step = find_gradients if options.eager or text.is_cpu else captured(find_gradients)
    for batch in batches:
        starts.copy_(batch)
        step()
        optimizer.step()
        schedule.step()
        history.append(loss.clone())
    return dg.all_reduce(torch.stack(history), group)


def plot(curves, path):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7, 3.5), layout="constrained").subplots()
    for name, curve in curves.items():
        axes.plot(range(1, len(curve) + 1), curve, label=name, linewidth=0.8)
    axes.set(xlabel="step", ylabel="loss, in nats a byte")
    axes.legend()
    axes.figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True, help="a CSV file for each step's losses")
    parser.add_argument("--plot", help="an image file for the curves")
    parser.add_argument("--eager", action="store_true", help="do not capture a step in a graph")
    for name, default in {"steps": 500, "hidden": 256, "batch": 32, "seeds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with dg.init() as group:
        linears = linears_of(options.hidden, group.size)
        compile_ahead(group, linears, LENGTH * options.batch, "float32")
        manual = "".join(topics[name] for name in sorted(topics)).encode()
        text, curves, finals = torch.tensor(list(manual), device=group.device), {}, {}
        for name in ("bf16", "tensor", "block"):
            runs = [losses(name, seed, text, group, options) for seed in range(options.seeds)]
            curves[name] = torch.stack(runs).mean(0).tolist()
            finals[name] = final = torch.stack(runs)[:, -LAST_STEPS:].mean(1)
            if group.rank == 0:
                gap = final.mean() / finals["bf16"].mean() - 1
                gaps = ", ".join(f"{each:+.2%}" for each in final / finals["bf16"] - 1)
                summary = f"final loss {final.mean():.4f}, {gap:+.2%} from bf16 (by seed {gaps})"
                print(f"{name:7} {summary}", flush=True)
        if group.rank == 0:
            with options.out.open("w", newline="") as file:
                rows = zip(range(1, options.steps + 1), *curves.values(), strict=True)
                csv.writer(file).writerows([("step", *curves), *rows])
            if options.plot:
                plot(curves, options.plot)


if __name__ == "__main__":
    main()
