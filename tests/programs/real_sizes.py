"""Trains models of a real width on GPU ranks, among torch's own kernels."""

import copy
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import distgemm as dg
from distgemm import functional
from distgemm.runtime import planner
from tests.programs.operations import main
from tests.programs.transformer import PlainMLP

HIDDEN, WIDTH, LAYERS, TOKENS, VOCABULARY, STEPS = 4096, 14336, 4, 4096, 8192, 20


def losses(model, loss_of, rate):
    optimiser, log = torch.optim.SGD(model.parameters(), rate), []
    for _ in range(STEPS):
        log.append((loss := loss_of(model)).detach())
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return torch.stack(log).float()


def assert_follows_one_rank(group, ours, plain, loss_of, rate):
    """Only rank 0 trains the plain model, and it does so last, so that nobody waits on a GPU."""
    group.synchronize()
    if group.rank == 0:
        expected = losses(plain, loss_of, rate)
        print(f"from {ours[0]:.3f} to {ours[-1]:.3f}, apart by {(ours - expected).abs().max():.4f}")
        drop = (expected[0] - expected[-1]).item()
        assert drop > 0.1 * expected[0]
        torch.testing.assert_close(ours, expected, rtol=0, atol=0.03 * drop)


def llama(group, numbers):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        hidden_size=HIDDEN,
        intermediate_size=WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=VOCABULARY,
    )
    with group.device:
        plain, tokens = LlamaForCausalLM(config).bfloat16(), torch.randint(VOCABULARY, (1, TOKENS))

    def loss_of(model):
        return model(tokens, labels=tokens).loss

    ours = losses(dg.nn.parallelize(copy.deepcopy(plain), group), loss_of, 0.1)
    assert group.last_plan.backend == "hopper"
    assert_follows_one_rank(group, ours, plain, loss_of, 0.1)


class Blocks(nn.Module):
    def __init__(self, group=None):
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(HIDDEN) for _ in range(LAYERS))
        self.mlps = nn.ModuleList(
            PlainMLP(HIDDEN, WIDTH)
            if group is None
            else dg.nn.GatedMLP(HIDDEN, WIDTH, group=group, sequence_parallel=True)
            for _ in range(LAYERS)
        )
        if group is not None:
            dg.nn.sum_gradients(self, group)

    def forward(self, x):
        for norm, mlp in zip(self.norms, self.mlps, strict=True):
            x = x + mlp(norm(x))
        return x


def sequence_parallel(group, numbers):
    models = []
    with group.device:
        for each in (None, group):
            torch.manual_seed(0)
            models.append(Blocks(each).bfloat16())
        x = torch.randn(TOKENS, HIDDEN).bfloat16()
    target = x.roll(1, 1)

    def loss_of(model):
        if model is models[0]:
            return F.mse_loss(model(x).float(), target.float())
        own = F.mse_loss(model(group.shard(x)).float(), group.shard(target).float())
        return functional.all_reduce(own / group.size, group)

    # Where ranks share a GPU, `auto` would rather not overlap these gathers.
    with mock.patch.object(planner, "left_out", return_value={"sequential": "", "ring": ""}):
        ours = losses(models[1], loss_of, 30.0)
    assert_follows_one_rank(group, ours, models[0], loss_of, 30.0)


if __name__ == "__main__":
    main([llama, sequence_parallel])
