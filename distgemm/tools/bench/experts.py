"""The contenders for a mixture of whole experts.

M is the tokens, N an expert's intermediate size and K the hidden size. Every rank draws all tokens
and their routing, so that it can work out its own experts' terms.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from ... import functional
from ...autograd import expert_mlps
from ...errors import DistGemmError
from ...nn import MixtureOfExperts
from ...nn.parameters import local
from ...ops import exchange
from ...runtime.group import Group
from .case import Case
from .mlp import Tensors, count_outside, with_gradients
from .timing import Contender

_Layer = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Mixture:
    """A call's result, and with `backward` the gradients of tokens, routing weights and experts."""

    def __init__(self, case: Case, group: Group) -> None:
        if group.device.type == "cuda" and group.runtime.backend != "hopper":
            raise DistGemmError("--op experts needs the hopper backend, or no graph can hold it")
        self._case, self._group, self._sizes = case, group, group.split(case.m)
        generator = torch.Generator(group.device).manual_seed(0)

        def random(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, device=group.device)

        self._x = random(case.m, case.k).bfloat16()  # also stands for the result's gradient
        scores = random(case.m, case.groups)
        if case.skew:  # the chance of each expert then falls with its place
            scores -= torch.arange(1, case.groups + 1, device=group.device).log()
        scores, self._indices = scores.topk(case.top_k)
        self._weights = scores.softmax(1)
        self._layer = MixtureOfExperts(
            *(case.k, case.n, case.groups),
            group=group,
            shard="experts",
            device=group.device,
            dtype=torch.bfloat16,
        ).requires_grad_(case.backward)
        self._own = self._indices - sum(group.split(case.groups)[: group.rank])
        self._expected = self._call(self._gathering(self._expert_by_expert), torch.float32)
        by = "distgemm's grouped_gemm" if case.backward else "torch._grouped_mm"
        self.notes = [f"the baseline gathers all tokens, and sorts and sums with torch around {by}"]

    def _call(self, layer: _Layer, dtype: torch.dtype = torch.bfloat16) -> Tensors:
        backward, shard = self._case.backward, self._group.shard
        x = shard(self._x).to(dtype).detach().requires_grad_(backward)
        weights = shard(self._weights).detach().requires_grad_(backward)
        with torch.set_grad_enabled(backward):
            y = layer(x, weights)
        if not backward:
            return (y,)
        results = with_gradients(y, [x, weights, *self._layer.parameters()], x.detach())
        return tuple(local(result) for result in results)

    def _gathering(self, partial: _Layer) -> _Layer:
        group, options = self._group, {"sizes": self._sizes, "sums_gradient": True}

        def layer(*tokens: torch.Tensor) -> torch.Tensor:
            every = (functional.all_gather(each, group, **options) for each in tokens)  # type: ignore[arg-type]
            return functional.reduce_scatter(partial(*every), group)

        return layer if group.size > 1 else partial

    def _expert_by_expert(self, x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        tokens, terms = [], []
        stacks = (local(stack).unbind() for stack in self._layer.parameters())
        for expert, matrices in enumerate(zip(*stacks, strict=True)):
            gate, up, down = (matrix.float() for matrix in matrices)
            chosen, choices = (self._own == expert).nonzero().T
            rows = x[chosen]
            features = F.silu(rows @ gate.T) * (rows @ up.T) * weights[chosen, choices, None]
            tokens.append(chosen)
            terms.append(features @ down.T)
        return torch.zeros_like(x).index_add(0, torch.cat(tokens), torch.cat(terms))

    def _sorted_by_torch(self, x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        gate, up, down = map(local, self._layer.parameters())
        count, top_k = len(down), self._case.top_k
        experts, order = self._own.where(self._own >= 0, count).flatten().sort()
        every = torch.arange(count, device=x.device)
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)
        # torch's own gradient wants groups whose sizes are whole 16 bytes.
        multiply = functional.grouped_gemm if self._case.backward else torch._grouped_mm
        rows = x.index_select(0, order // top_k)
        features = F.silu(multiply(rows, gate.mT, offs=ends)) * multiply(rows, up.mT, offs=ends)
        results = multiply(features, down.mT, offs=ends)
        if self._group.size > 1:
            results = results.where((experts < count)[:, None], 0)
        results = results.index_select(0, order.argsort()).view(len(x), top_k, -1)
        return torch.bmm(weights[:, None].to(x.dtype), results)[:, 0]

    def _experts_alone(self, _: int) -> None:
        backward, layer = self._case.backward, self._layer
        x, weights = (t.detach().requires_grad_(backward) for t in (self._x, self._weights))
        y = expert_mlps.partial_results(x, self._indices, weights, layer.own(), self._group)
        if backward:
            with_gradients(y, [x, weights, *layer.parameters()], self._x)

    def contenders(self) -> dict[str, Contender]:
        case, group, sizes = self._case, self._group, self._sizes
        indices, baseline = group.shard(self._indices), self._gathering(self._sorted_by_torch)
        contenders: dict[str, Contender] = {
            "distgemm": lambda _: self._call(lambda x, w: self._layer(x, indices, w, sizes)),
            "sequential" if group.size > 1 else "torch": lambda _: self._call(baseline),
        }
        if group.size == 1:
            return contenders
        chosen = expert_mlps.chosen_ranks(self._indices, case.groups, group.size)

        def transfer(_: int) -> None:
            for _ in range(1 + case.backward):
                tokens = exchange.dispatch(group.shard(self._x), chosen, group, sizes)
                exchange.combine(tokens, chosen, group, sizes)

        return contenders | {"our gemm": self._experts_alone, "transfer": transfer}

    def count_wrong(self, results: Tensors, leeway: float = 1) -> int:
        """Each expert is judged alone, since one with more tokens has larger gradients."""
        pairs = [*zip(results, self._expected, strict=True)]
        pairs[3:] = [pair for stacks in pairs[3:] for pair in zip(*stacks, strict=True)]
        return sum(
            count_outside(got, right.float(), torch.bfloat16, leeway) for got, right in pairs
        )
