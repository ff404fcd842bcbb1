"""Trains a small sequence-parallel transformer to predict the bytes of this file.

    distgemm run -n 2 examples/train.py
    torchrun --nproc-per-node 2 examples/train.py

Each step has another sequence length. Without dropout, any number of ranks gives the same losses.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import distgemm as dg

BYTES, HEAD_SIZE, LONGEST, BATCH = 256, 16, 64, 8


class Block(nn.Module):
    """Maps this rank's part of `[sequence, batch, hidden]` to the like."""

    def __init__(self, hidden: int, dropout: float, group: dg.Group) -> None:
        super().__init__()
        parallel = {"group": group, "sequence_parallel": True, "sequence_dim": 0}
        self.attention_norm, self.mlp_norm = nn.RMSNorm(hidden), nn.RMSNorm(hidden)
        self.qkv = dg.nn.ColumnParallelLinear(hidden, [hidden] * 3, bias=False, **parallel)
        self.output = dg.nn.RowParallelLinear(hidden, hidden, **parallel)
        self.mlp = dg.nn.GatedMLP(hidden, 3 * hidden, **parallel)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Between the two layers a rank has the whole sequence, but only its own heads.
        heads = [
            part.unflatten(-1, (-1, HEAD_SIZE)).permute(1, 2, 0, 3)
            for part in self.qkv(self.attention_norm(x))
        ]
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.dropout(self.output(attended.permute(2, 0, 1, 3).flatten(2)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class LanguageModel(nn.Module):
    def __init__(self, hidden: int, dropout: float, group: dg.Group) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(BYTES, hidden), nn.Embedding(LONGEST, hidden)
        self.blocks = nn.Sequential(*(Block(hidden, dropout, group) for _ in range(2)))
        self.head = nn.Sequential(nn.RMSNorm(hidden), nn.Linear(hidden, BYTES))

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.bytes(tokens) + self.positions(positions)))


def train(group: dg.Group, steps: int, heads: int, dropout: float) -> None:
    torch.manual_seed(0)  # the same weights on every rank...
    model = LanguageModel(heads * HEAD_SIZE, dropout, group).to(group.device)
    dg.nn.parallelize(model, group)
    torch.manual_seed(1 + group.rank)  # ...other dropout masks for other tokens...
    batches = torch.Generator().manual_seed(0)  # ...and the same batches
    text = torch.tensor(list(Path(__file__).read_bytes()))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    for step in range(1, steps + 1):
        length = int(torch.randint(LONGEST // 2, LONGEST + 1, (), generator=batches))
        starts = torch.randint(len(text) - length, (BATCH,), generator=batches)
        positions = group.shard(torch.arange(length))[:, None]
        tokens, targets = (text[starts + positions + ahead].to(group.device) for ahead in (0, 1))

        with torch.autocast("cuda", torch.bfloat16, enabled=group.device.type == "cuda"):
            logits = model(tokens, positions.to(group.device))
        losses = F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="none")
        # The mean over all ranks' tokens is a product too.
        weights = torch.full_like(losses, 1 / (length * BATCH))
        loss = dg.gemm_all_reduce(losses, weights[:, None], group)

        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor()
        optimizer.step()
        optimizer.zero_grad()
        if group.rank == 0 and (step == 1 or step % 10 == 0):
            print(f"step {step:3}  length {length}  loss {loss.item():.3f}  norm {norm:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a sequence-parallel transformer.")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--heads", type=int, default=12, help="a multiple of the number of ranks")
    parser.add_argument("--dropout", type=float, default=0.0)
    arguments = parser.parse_args()
    with dg.init() as group:
        if arguments.heads % group.size:
            parser.error(f"{group.size} ranks cannot share {arguments.heads} heads; pass --heads")
        train(group, arguments.steps, arguments.heads, arguments.dropout)


if __name__ == "__main__":
    main()
