"""The cost model's error on published multi-GPU times. Needs no GPU.

python benchmarks/cost_model.py

Each prediction is given the shape, the time of the GEMM alone and the link's speed, and nothing
else. docs/tools.md has the first table that it prints.
"""

import dataclasses
import statistics
from typing import NamedTuple

from distgemm.tools import machine
from distgemm.tools.bench.case import Case
from distgemm.tools.study import projection

GATHER, SCATTER = "all_gather_gemm", "gemm_reduce_scatter"
FUSED = {GATHER: "rotate", SCATTER: "direct"}


class Published(NamedTuple):
    """Other people's measurements of their own kernels, in microseconds. Shapes are global."""

    source: str
    machine: str
    case: Case
    gemm: float | None
    sequential: float
    fused: float | None


def jax(ranks, sequential, fused):
    case = Case(GATHER, 1024 * ranks, 4096 * ranks, 4096, ranks)
    return Published("JAX's collective matmul guide", "h100", case, 43 * ranks, sequential, fused)


def recipes(m, *times):
    case = Case(GATHER, m, 3584 * 8, 8192, 8)
    return Published("yifuwang/symm-mem-recipes", "h100", case, *times)


def flux(op, n, k, *times):
    return Published("Flux's README", "h800", Case(op, 4096, n, k, 8), *times)


def kraken(m, sequential):
    """It gives no GEMM alone. Its K is taken as a rank's, as its times' growth with M implies."""
    case = Case(SCATTER, m, 4096, 14336 * 8, 8)
    return Published("meta-pytorch/kraken PR 19", "h100", case, None, sequential, None)


PUBLISHED = [
    jax(2, 147, 102),
    jax(4, 290, 212),
    jax(8, 565, 436),
    recipes(4096, 403, 652, 543),
    recipes(8192, 828, 1291, 948),
    recipes(16384, 1672, 2541, 1846),
    flux(GATHER, 49152, 12288, 814, 1429, 957),
    flux(SCATTER, 12288, 49152, 822, 1408, 932),
    kraken(512, 134),
    kraken(1024, 224),
    kraken(2048, 423),
]


class Check(NamedTuple):
    row: Published
    form: str
    published: float
    predicted: float

    @property
    def error(self):
        return self.predicted / self.published - 1


def checks_of(row):
    described = machine.load(row.machine)
    setting = projection.setting_on(described, row.case)
    gemm = row.gemm / 1e6 if row.gemm else projection.gemm_seconds(row.case, described, setting)
    sequential = projection.predict_sequential(row.case, setting, gemm)
    yield Check(row, "sequential", row.sequential, 1e6 * sequential)
    if row.fused:
        case = dataclasses.replace(row.case, schedule=FUSED[row.case.op])
        yield Check(row, "fused", row.fused, 1e6 * projection.predict(case, setting, gemm)[0])


def table(headings, rows):
    lines = [" | ".join(map(str, row)) for row in (headings, *rows)]
    lines.insert(1, " | ".join(["---"] * len(headings)))
    return "\n".join(f"| {line} |" for line in lines)


def summary(groups):
    rows = [
        (
            name,
            len(errors),
            f"{statistics.median(map(abs, errors)):.1%}",
            f"{max(errors, key=abs):+.1%}",
        )
        for name, errors in groups.items()
    ]
    return table(("Times", "Count", "Median absolute error", "Worst"), rows)


def published_tables(checks):
    rows = [
        (
            row.source,
            f"{row.case.ranks} x {row.machine.upper()}",
            f"{row.case.collective} {'x'.join(map(str, row.case.local()))}",
            row.gemm or "modelled",
            form,
            published,
            f"{predicted:.0f}",
            f"{check.error:+.1%}",
        )
        for check in checks
        for row, form, published, predicted in [check]
    ]
    headings = ("Source", "GPUs", "Local MxNxK", "GEMM", "Form", "Published", "Predicted", "Error")
    eight = [check for check in checks if check.row.case.ranks == 8 and check.row.gemm]
    groups = {
        "8 GPUs, with the GEMM alone published": eight,
        "of those, sequential": [check for check in eight if check.form == "sequential"],
        "of those, fused": [check for check in eight if check.form == "fused"],
        "every row": checks,
    }
    errors = {name: [check.error for check in group] for name, group in groups.items()}
    return summary(errors), table(headings, rows)


if __name__ == "__main__":
    checks = [check for row in PUBLISHED for check in checks_of(row)]
    print(*published_tables(checks), sep="\n\n")
