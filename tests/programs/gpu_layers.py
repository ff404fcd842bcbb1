"""Checks the layers in bf16 on Hopper GPUs. On CPU ranks it checks all but the graph's capture.

Usage: gpu_layers.py [SECTION...]. Prints a line for each section that passes.
"""

import copy

import torch

import distgemm as dg
from tests.programs.layers import follow_loss_curve
from tests.programs.models import prompt, small
from tests.programs.operations import main
from tests.programs.transformer import PlainMLP, assert_same_gradients


def assert_on_best_backend(group):
    assert group.last_plan.backend == ("hopper" if group.device.type == "cuda" else "cpu")


def assert_near(result, expected):
    """Within a few roundings to bf16 of the largest element."""
    tolerance = 0.03 * float(expected.detach().abs().max())
    torch.testing.assert_close(result.float(), expected, rtol=0, atol=tolerance)


def pair_of_mlps(group):
    torch.manual_seed(0)
    plain = PlainMLP(48, 112).to(group.device, torch.bfloat16)
    mlp = dg.nn.GatedMLP.from_linear(*plain.children(), group=group, sequence_parallel=True)
    return plain.float(), mlp


def assert_step_matches(group, plain, mlp, x, seed, result, shard):
    plain.zero_grad()
    x = x.float().requires_grad_()
    expected = plain(x)
    expected.backward(seed.float())
    assert_near(result, group.shard(expected))
    assert_near(shard.grad, group.shard(x.grad))
    assert_same_gradients(mlp, plain, assert_near)
    assert_on_best_backend(group)


def first_use_in_backward(group, numbers):
    """This comes first: no earlier call has loaded kernels for the backward pass's layouts."""
    plain, mlp = pair_of_mlps(group)
    x, seed = numbers(64, 48), numbers(64, 48)
    shard = group.shard(x).clone().requires_grad_()
    result = mlp(shard)
    result.backward(group.shard(seed))
    assert_step_matches(group, plain, mlp, x, seed, result, shard)


def captured(group, numbers):
    plain, mlp = pair_of_mlps(group)
    x, seed = numbers(64, 48), numbers(64, 48)
    shard, results = group.shard(x).clone().requires_grad_(), []

    def step():
        mlp.zero_grad()
        shard.grad = None
        result = mlp(shard)
        result.backward(group.shard(seed))
        results[:] = [result.detach()]

    replay = step
    if group.device.type == "cuda":
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
            step()
        with torch.cuda.graph(graph, stream=stream):
            step()
        replay = graph.replay
    for _ in range(3):
        x.copy_(numbers(64, 48))
        seed.copy_(numbers(64, 48))
        shard.data.copy_(group.shard(x))
        replay()
        assert_step_matches(group, plain, mlp, x, seed, results[0], shard)


def llama(group, numbers):
    plain = small("llama").to(group.device, torch.bfloat16)
    model = dg.nn.parallelize(copy.deepcopy(plain), group)
    tokens = prompt(group)
    with torch.inference_mode():
        assert_near(model(tokens).logits, plain.float()(tokens).logits)
    assert_on_best_backend(group)


def sequence_parallel_llama(group, numbers):
    plain = small("llama").to(group.device, torch.bfloat16)
    model = dg.nn.parallelize(copy.deepcopy(plain), group, sequence_parallel=True)
    results = [each(prompt(group), labels=prompt(group)) for each in (model, plain.float())]
    for result in results:
        result.loss.backward()
    assert_on_best_backend(group)
    assert_near(results[0].logits, results[1].logits)
    assert_same_gradients(model, plain, assert_near)


def training(group, numbers):
    follow_loss_curve(group, autocast=True, tolerance=0.03)
    assert_on_best_backend(group)


CASES = [first_use_in_backward, captured, llama, sequence_parallel_llama, training]

if __name__ == "__main__":
    main(CASES)
