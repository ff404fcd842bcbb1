"""A GatedMLP's forward and backward pass in FP8 on one GPU, beside torch's bf16 layers.

python benchmarks/fp8_mlp.py [--torchao] [--kernels]

The weights change before every pass, so that their casts are timed too.
"""

import argparse
import copy
import statistics

import torch
import torch.nn.functional as F
from fp8_kernels import Linear, compile_ahead
from torch import nn

import distgemm as dg

ROUNDS, PASSES = 5, 5


class PlainMLP(nn.Module):
    def __init__(self, hidden, intermediate):
        super().__init__()
        self.gate = nn.Linear(hidden, intermediate, bias=False)
        self.up = nn.Linear(hidden, intermediate, bias=False)
        self.down = nn.Linear(intermediate, hidden, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def contenders(plain, group, with_torchao):
    def ours():
        return dg.nn.GatedMLP.from_linear(*plain.children(), group=group)

    models = {"torch, bf16": plain, "distgemm, bf16": ours()}
    for scaling in ("tensor", "block"):
        models[f"distgemm, {scaling}"] = dg.nn.train_in_fp8(ours(), scaling)
    if with_torchao:
        try:
            from torchao.float8 import convert_to_float8_training
        except ImportError as error:
            print(f"torchao is not timed: {error}")
            return models
        models["torchao, compiled"] = torch.compile(
            convert_to_float8_training(copy.deepcopy(plain))
        )
    return models


def one_pass(model, x, grad):
    with torch.no_grad():
        for weight in model.parameters():
            getattr(weight, "to_local", weight.detach)()[0, 0].neg_()
    model.zero_grad()
    x.grad = None
    model(x).backward(grad)


def milliseconds(model, x, grad):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    one_pass(model, x, grad)
    start.record()
    for _ in range(PASSES):
        one_pass(model, x, grad)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / PASSES


def print_kernels(model, x, grad):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        one_pass(model, x, grad)
        torch.cuda.synchronize()
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA and event.device_time > 10:
            print(f"    {event.device_time:8.0f} us  {event.name[:60]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hidden", type=int, default=4096)
    parser.add_argument("--intermediate", type=int, default=14336)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--torchao", action="store_true", help="time its compiled float8 too")
    parser.add_argument("--kernels", action="store_true", help="list each pass's kernels")
    options = parser.parse_args()
    with dg.init() as group:
        hidden, width = options.hidden, options.intermediate
        linears = [Linear(hidden, (width, width), True, True), Linear(width, (hidden,), False)]
        compile_ahead(group, linears, options.tokens, "bfloat16")
        with torch.device(group.device):
            plain = PlainMLP(hidden, width).bfloat16()
            x, grad = (torch.randn(options.tokens, hidden).bfloat16() for _ in range(2))
        x.requires_grad_()
        models = contenders(plain, group, options.torchao)
        # In turns, so that all meet the same clocks.
        times = {name: [] for name in models}
        for _ in range(ROUNDS):
            for name, model in models.items():
                times[name].append(milliseconds(model, x, grad))
        baseline = statistics.median(times["torch, bf16"])
        one_pass(plain, x, grad)
        expected = x.grad.float()
        for name, model in models.items():
            one_pass(model, x, grad)
            error = (x.grad - expected).norm() / expected.norm()
            time = statistics.median(times[name])
            print(f"{name:20} {time:7.2f} ms  {baseline / time:5.2f}x  gradient off by {error:.3f}")
            if options.kernels:
                print_kernels(model, x, grad)


if __name__ == "__main__":
    main()
