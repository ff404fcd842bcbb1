"""The whole layer of experts on one GPU, beside a sort, `torch._grouped_mm` and a sum.

python benchmarks/experts.py [TOKENSxHIDDENxWIDTH ...]

Passes are replayed from graphs, in turns. The backward pass is what it adds to a forward pass that
prepares for it, and counts twice that pass's operations.
"""

import argparse
import functools

import torch
import torch.nn.functional as F

import distgemm as dg
from distgemm.gemms.hopper import precompile
from distgemm.gemms.hopper.config import Variant
from distgemm.gemms.hopper.tilings import configs_for
from distgemm.tools.bench.timing import Effort, compare

SIZES = ["24576x1536x256", "32768x4096x1024"]
GRADIENTS = ["x", "weights", "gate", "up", "down"]


def compile_ahead():
    """The kernels that large layers take, on all cores at once."""
    rows = Variant(grouping="rows")
    inward = rows._replace(activation="swiglu", indexed="a", weighs_rows=True)
    depth = Variant(a_k_major=False, b_k_major=False, grouping="depth")
    variants = {rows, inward, inward._replace(keeps_preactivations=True)}
    variants |= {rows._replace(b_k_major=False, indexed=operand) for operand in ("", "a")}
    variants |= {depth._replace(indexed=operand) for operand in "ab"}
    configs = (config for variant in variants for config in configs_for(variant))
    recipes = [config.recipe() for config in configs if config.tiling[:2] == (128, 256)]
    list(precompile.compile_in_parallel(recipes))


def by_torch(x, indices, weights, both, down):
    chosen, order = indices.flatten().sort()
    offs = torch.searchsorted(chosen, torch.arange(1, len(down) + 1, device=x.device)).int()
    rows = x.index_select(0, order // indices.shape[1])
    gate, up = torch._grouped_mm(rows, both.mT, offs=offs).chunk(2, -1)
    results = torch._grouped_mm(F.silu(gate) * up, down.mT, offs=offs)
    results = results.index_select(0, order.argsort()).view(*indices.shape, -1)
    return torch.bmm(weights[:, None].to(x.dtype), results)[:, 0]


def one_pass(name, layer, leaves, grad, _=0):
    with torch.set_grad_enabled(name != "forward"):
        result = layer()
    if name != "both":
        return [result.detach()]
    return [result.detach(), *torch.autograd.grad(result, leaves, grad)]


def print_kernels(title, call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    kernels = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    kernels.sort(key=lambda kernel: kernel.time_range.start)
    short = [kernel.device_time for kernel in kernels if kernel.device_time < 8]
    listed = [f"{k.name[:28]} {k.device_time:.0f}" for k in kernels if k.device_time >= 8]
    listed.append(f"{len(short)} others {sum(short):.0f}")
    print(f"  {title}, us: {', '.join(listed).replace('distgemm_', '')}", flush=True)


def measure(size, options, group):
    tokens, hidden, width = map(int, size.split("x"))
    like, count = {"device": group.device, "dtype": torch.bfloat16}, options.experts
    both = torch.randn(count, 2 * width, hidden, **like) / hidden**0.5
    down = torch.randn(count, hidden, width, **like) / width**0.5
    layer = dg.nn.MixtureOfExperts.from_weights(
        *both.chunk(2, 1), down, group=group, shard="experts"
    ).requires_grad_()
    x, grad = (torch.randn(tokens, hidden, **like) for _ in range(2))
    scores = torch.randn(tokens, count, device=group.device).softmax(-1)
    weights, indices = scores.topk(options.top_k)
    for leaf in x, weights, both, down:
        leaf.requires_grad_()

    def ours():
        return layer(x, indices, weights)

    layers = {
        "distgemm": (ours, [x, weights, *layer.parameters()]),
        "torch": (lambda: by_torch(x, indices, weights, both, down), [x, weights, both, down]),
    }

    def calls(name):
        return {k: functools.partial(one_pass, name, *each, grad) for k, each in layers.items()}

    print(f"{size}, {count} experts, top {options.top_k}", flush=True)
    flops, seconds = 6 * tokens * options.top_k * hidden * width, {}
    for name in "forward", "preparing", "both":
        timings = compare(calls(name), group.device, Effort(seconds=0.03, rounds=3))
        seconds[name] = {key: timing.seconds for key, timing in timings.items()}
        if name == "both":
            seconds[name] = {k: t - seconds["preparing"][k] for k, t in seconds[name].items()}
        if name != "preparing":
            title, work = ("backward", 2 * flops) if name == "both" else (name, flops)
            figures = (
                f"{key} {time * 1e6:.0f} us, {work / time / 1e12:.0f} TFLOP/s"
                for key, time in seconds[name].items()
            )
            print(f"  {title}: {'; '.join(figures)}", flush=True)
        del timings
        torch.cuda.empty_cache()

    found, (*expected, of_both, of_down) = (calls("both")[key]() for key in ("distgemm", "torch"))
    expected += [*of_both.chunk(2, 1), of_down]
    errors = {
        name: float((getattr(got, "to_local", got.detach)() - right).norm() / right.norm())
        for name, got, right in zip(["result", *GRADIENTS], found, expected, strict=True)
    }
    print("  off torch's by", ", ".join(f"{name} {error:.4f}" for name, error in errors.items()))
    for name in ("forward", "both") if options.kernels else ():
        print_kernels(name, calls(name)["distgemm"])
    return all(error < 0.03 for error in errors.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sizes", nargs="*", default=SIZES, metavar="TOKENSxHIDDENxWIDTH")
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--top-k", type=int, default=8)
    parser.add_argument("--kernels", action="store_true", help="list each kernel's time")
    options = parser.parse_args()
    compile_ahead()
    with dg.init() as group, torch.cuda.stream(torch.cuda.Stream()):
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
        agrees = [measure(size, options, group) for size in options.sizes]
    if not all(agrees):
        raise SystemExit("the results differ from torch's")


if __name__ == "__main__":
    main()
