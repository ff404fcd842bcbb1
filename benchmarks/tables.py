"""Rewrites the figures of docs/performance.md and README.md from benchmarks/results/.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`, and what a script printed after
`<!-- output: PART ... -->`.
"""

import json
import re
from pathlib import Path
from statistics import geometric_mean, median

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results"
PAGES = ROOT / "docs" / "performance.md", ROOT / "README.md"
OPERATIONS = {
    "all_gather_gemm": "gather",
    "gemm_reduce_scatter": "scatter",
    "gemm_all_reduce": "all-reduce",
}


def results_of(name):
    return json.loads((RESULTS / f"{name}.json").read_text())["results"]


def chosen(*names, op=None, rows=1, depth=1):
    """The results of those files with that operation, and at least so many rows and so much K."""
    found = [result for name in names for result in results_of(name)]
    if wrong := [result["local"] for result in found if result["wrong_elements"]]:
        raise SystemExit(f"{', '.join(names)}: the results were wrong at {wrong}")
    return [
        result
        for result in found
        if op in (None, result["case"]["op"])
        if result["local"][0] >= rows and result["local"][2] >= depth
    ]


def fastest(result, *prefixes):
    return min(time for name, time in result["seconds"].items() if name.startswith(prefixes))


def over(results, *prefixes):
    """Our times over the fastest of those contenders."""
    return [result["seconds"]["distgemm"] / fastest(result, *prefixes) for result in results]


def speed_ups(results, *prefixes):
    return [1 / ratio for ratio in over(results, *prefixes)]


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def summary(ratios):
    return len(ratios), *(f"{f(ratios):.2f}" for f in (geometric_mean, min, max))


def speed_up_table(rows):
    headings = "Case", "Shapes", "Speed-up", "Lowest", "Highest"
    return table(headings, [(label, *summary(ratios)) for label, ratios in rows.items()])


def local_rows():
    cases = {
        "bf16, the suite": chosen("gemm"),
        "bf16, 150 to 1300 rows, held out": chosen("middle"),
        "bf16, 640 to 1536 columns": chosen("narrow"),
        "bf16, a weight gradient's layout": chosen("gemm-tn"),
        "bf16 with `invariant=True`": chosen("invariant"),
        "bf16 by the Ampere kernel, from 2048 rows": chosen("ampere", rows=2048),
        "FP8, from 512 rows": chosen("fp8-tensor", rows=512),
        "FP8 with block scales, from 512 rows": chosen("fp8-block", rows=512),
        "Groups of skewed sizes": chosen("grouped"),
        "2:4 sparse weights": chosen("sparse"),
    }
    for result in chosen("activations"):
        cases.setdefault(f"`{result['case']['activation']}`", []).append(result)
    return {label: speed_ups(results, "torch") for label, results in cases.items()}


def rig_cases():
    for rig, ops in ("paced", ["all_gather_gemm"]), ("scaled", OPERATIONS):
        for op in ops:
            yield rig, op


def rigs():
    rows = []
    for rig, op in rig_cases():
        for shapes, name in ("suite", rig), ("held out", f"{rig}-held-out"):
            results = chosen(name, op=op, rows=512)
            gemms = over(results, "our gemm", "library gemm")
            floors = map(min, gemms, over(results, "transfer"))
            count, *figures = summary(speed_ups(results, "sequential", "chunked"))
            fused = sum("one launch" in result["plan"] for result in results)
            label = f"`{rig}` {OPERATIONS[op]}, {shapes}"
            rows.append((label, f"{geometric_mean(floors):.2f}", *figures, f"{fused} of {count}"))
    return table(("Case", "Over the floor", "Speed-up", "Lowest", "Highest", "One launch"), rows)


def loopback():
    rows = []
    for name in "scatter", "all-reduce":
        for shapes, suffix in ("suite", ""), ("held out", "-held-out"):
            every = chosen(f"loopback-{name}{suffix}", rows=512)
            large = chosen(f"loopback-{name}{suffix}", rows=2048, depth=3456)
            short = [r for r in every if r["local"][0] == 512 and r["local"][2] >= 3456]
            ratios = (
                over(results, "our gemm", "library gemm") for results in (large, short, every)
            )
            rows.append((f"{name}, {shapes}", *(f"{geometric_mean(x):.2f}" for x in ratios)))
    return table(("Case", "M ≥ 2048, K ≥ 3456", "M = 512, K ≥ 3456", "All from 512 rows"), rows)


def invariance():
    local, distributed = chosen("invariant"), chosen("loopback-invariant")
    rows = []
    for op, label in {"gemm": "gemm", **OPERATIONS}.items():
        results = [result for result in local + distributed if result["case"]["op"] == op]
        errors = [max(r["errors"][name] for r in results) for name in ("distgemm", "ordinary")]
        time = geometric_mean(over(results, "ordinary"))
        rows.append((label, len(results), f"{time:.2f}", *(f"{error:.1e}" for error in errors)))
    return table(("Operation", "Shapes", "Over the ordinary time", "Error", "Ordinary error"), rows)


def async_tp():
    return speed_up_table(
        {
            f"{OPERATIONS[op]}, {ranks} ranks": speed_ups(
                chosen(f"async-tp-{ranks}", op=op), "torch"
            )
            for ranks in (2, 4)
            for op in OPERATIONS
        }
    )


def model_errors():
    cases = {f"`{rig}`": chosen(rig, f"{rig}-held-out") for rig in ("paced", "scaled")}
    # Elsewhere the predicted time is that of NVLink, which this rig lacks.
    cases["`loopback`, M ≥ 2048, K ≥ 3456"] = [
        result
        for name in ("loopback-scatter", "loopback-all-reduce")
        for result in chosen(name, f"{name}-held-out", rows=2048, depth=3456)
    ]
    rows = []
    for label, results in cases.items():
        errors = [abs(r["predicted_seconds"] / r["seconds"]["distgemm"] - 1) for r in results]
        rows.append((label, len(errors), f"{median(errors):.1%}"))
    return table(("Rig", "Cases", "Median error"), rows)


def headline():
    cases = {
        "bf16 GEMM over cuBLAS": chosen("gemm"),
        "The same with 150 to 1300 rows": chosen("middle"),
        "FP8 GEMM over cuBLAS, with a scale for each tensor": chosen("fp8-tensor", rows=512),
        "FP8 GEMM with block scales, over the same": chosen("fp8-block", rows=512),
        "Grouped GEMM over `torch._grouped_mm`": chosen("grouped"),
    }
    rows = {label: speed_ups(results, "torch") for label, results in cases.items()}
    for rig, op in rig_cases():
        results = chosen(rig, f"{rig}-held-out", op=op, rows=512)
        rows[f"`{op}` on the `{rig}` rig"] = speed_ups(results, "sequential", "chunked")
    return speed_up_table(rows)


TABLES = {each.__name__: each for each in (rigs, loopback, invariance, async_tp, model_errors)}
TABLES |= {"local": lambda: speed_up_table(local_rows()), "headline": headline}


def refreshed(page):
    def replace(found):
        if found[2] == "table":
            text = TABLES[found[3]]()
        else:
            printed = "".join((RESULTS / f"{part}.txt").read_text() for part in found[3].split())
            text = f"```text\n{printed}```"
        return f"{found[1]}\n{text}\n<!-- end -->"

    return re.sub(
        r"(<!-- (table|output): (.*?) -->).*?<!-- end -->", replace, page, flags=re.DOTALL
    )


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(refreshed(path.read_text()))
