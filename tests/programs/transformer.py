"""A small transformer, unsharded in plain torch or sequence-parallel, and how tests train it."""

import contextlib
import functools
import os
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

import distgemm as dg
from distgemm import functional
from distgemm.nn.parameters import gather_state
from tests.jobs import FOLDER_VARIABLE

VOCABULARY, HEAD_SIZE, HEADS, INTERMEDIATE = 32, 8, 6, 112
HIDDEN = HEADS * HEAD_SIZE

close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)
equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


class PlainMLP(nn.Module):
    def __init__(self, hidden, intermediate, bias=False):
        super().__init__()
        self.gate_proj = nn.Linear(hidden, intermediate, bias)
        self.up_proj = nn.Linear(hidden, intermediate, bias)
        self.down_proj = nn.Linear(intermediate, hidden, bias)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class PlainLinears(nn.Module):
    """Draws the same weights as a column layer with a list of features, under the same keys."""

    def __init__(self, in_features, widths, bias=True):
        super().__init__()
        linears = [nn.Linear(in_features, width, bias) for width in widths]
        self.weight = nn.ParameterList(linear.weight for linear in linears)
        self.bias = nn.ParameterList(linear.bias for linear in linears) if bias else None

    def forward(self, x):
        biases = self.bias or [None] * len(self.weight)
        return [F.linear(x, *pair) for pair in zip(self.weight, biases, strict=True)]


class Transformer(nn.Module):
    """Takes `[sequence, batch]` tokens. The same seed gives the same weights with a group."""

    def __init__(self, group=None):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.norms = nn.ModuleList(nn.LayerNorm(HIDDEN) for _ in range(3))
        if group is None:
            self.qkv = PlainLinears(HIDDEN, [HIDDEN] * 3, bias=False)
            self.output = nn.Linear(HIDDEN, HIDDEN)
            self.mlp = PlainMLP(HIDDEN, INTERMEDIATE)
        else:
            options = {"group": group, "sequence_parallel": True, "sequence_dim": 0}
            self.qkv = dg.nn.ColumnParallelLinear(HIDDEN, [HIDDEN] * 3, bias=False, **options)
            self.output = dg.nn.RowParallelLinear(HIDDEN, HIDDEN, **options)
            self.mlp = dg.nn.GatedMLP(HIDDEN, INTERMEDIATE, **options)
        self.head = nn.Linear(HIDDEN, VOCABULARY)
        if group is not None:
            dg.nn.sum_gradients(self, group)

    def forward(self, tokens):
        x = self.embedding(tokens)
        q, k, v = (
            part.unflatten(-1, (-1, HEAD_SIZE)).permute(1, 2, 0, 3)
            for part in self.qkv(self.norms[0](x))
        )
        # Written out, because fused attention prepares itself anew for each length on a GPU.
        mask = q.new_full((q.shape[2], q.shape[2]), -torch.inf).triu(1)
        attended = (q @ k.mT / HEAD_SIZE**0.5 + mask).softmax(-1).to(v.dtype) @ v
        x = x + self.output(attended.permute(2, 0, 1, 3).flatten(2))
        x = x + self.mlp(self.norms[1](x))
        return self.head(self.norms[2](x))


def pair_of_models(group):
    """The unsharded model and the sharded one, with the same weights."""
    torch.manual_seed(0)
    plain = Transformer().to(group.device)
    torch.manual_seed(0)
    return plain, Transformer(group).to(group.device)


def counting(length, device, seed=0):
    """Two sequences that count in threes, and their next tokens."""
    starts = torch.randint(VOCABULARY, (2,), generator=torch.Generator().manual_seed(seed))
    tokens = ((starts + 3 * torch.arange(length + 1)[:, None]) % VOCABULARY).to(device)
    return tokens[:-1], tokens[1:]


def changing_batches(device):
    """50 batches, each of another length."""
    return [counting(1 + step * 7 % 50, device, step) for step in range(50)]


def loss_of(model, tokens, targets, group=None):
    """With a group, this rank's term of the mean."""
    count = targets.numel()
    if group is not None:
        tokens, targets = group.shard(tokens), group.shard(targets)
    logits = model(tokens).float().flatten(0, 1)
    return F.cross_entropy(logits, targets.flatten(), reduction="sum") / count


def train(model, batches, group=None, *, autocast=False):
    """Returns each step's loss, or this rank's term of it, and its norm before clipping."""
    optimizer, history = torch.optim.AdamW(model.parameters(), 3e-3, foreach=True), []
    for tokens, targets in batches:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
            loss = loss_of(model, tokens, targets, group)
        loss.backward()
        if group is None:
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        else:
            norm = dg.nn.clip_grad_norm_(model.parameters(), 0.5, group=group)
        optimizer.step()
        optimizer.zero_grad()
        history.append(torch.stack([loss.detach(), norm]))
    return torch.stack(history).unbind(1)


def whole(tensor):
    if not isinstance(tensor, DTensor):
        return tensor
    if type(tensor.placements[-1]).__name__ == "_StridedShard":  # which torch 2.11 cannot gather
        return gather_state({"": tensor})[""].to(tensor.device)
    return tensor.full_tensor()


def assert_same_gradients(model, plain, assert_same=close):
    for (name, parameter), other in zip(model.named_parameters(), plain.parameters(), strict=True):
        try:
            assert_same(whole(parameter.grad), other.grad)
        except AssertionError as error:
            raise AssertionError(f"the gradient of {name}: {error}") from None


def assert_same_weights(model, plain, assert_same=close):
    assert_same(dg.nn.full_state_dict(model), plain.state_dict(), check_device=False)


def spy(operation):
    return mock.patch.object(functional, operation, wraps=getattr(functional, operation))


@contextlib.contextmanager
def rounds(group):
    """The names of the operations that the group runs meanwhile, in backward passes too."""
    names, run = [], group.runtime.run

    def record(kind, spec, tensors):
        names.append(spec.operation)
        return run(kind, spec, tensors)

    with mock.patch.object(group.runtime, "run", record):
        yield names


def shared_folder(name):
    return Path(os.environ[FOLDER_VARIABLE], name)


def wait_for_all(group):
    group.runtime.from_every_rank("a test", 0)
