"""Rewrites the tables of docs/performance.md from benchmarks/results/.

A table stands between `<!-- results: NAME ... -->` and `<!-- end -->`. The first name picks its
kind from `TABLES`.
"""

import itertools
import json
import re
import statistics
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "performance.md"
SCORED_ROWS = 512  # fewer rows measure latency, which a floor of bandwidth and FLOPs ignores

# A label, a statistic of the speed-ups, and the fewest rows of the shapes that count.
SUMMARIES = [
    ("geometric mean", statistics.geometric_mean, 1),
    ("the same, M ≥ 2048", statistics.geometric_mean, 2048),
    ("lowest", min, 1),
]
SCORED_SUMMARIES = [
    (f"geometric mean, M ≥ {SCORED_ROWS}", statistics.geometric_mean, SCORED_ROWS),
    (f"lowest, M ≥ {SCORED_ROWS}", min, SCORED_ROWS),
]


def results_of(name):
    return json.loads((ROOT / "benchmarks" / "results" / f"{name}.json").read_text())["results"]


def table(rows):
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def shape(result):
    return "x".join(map(str, result["local"]))


def microseconds(seconds):
    return f"{seconds * 1e6:.1f}" if seconds < 1e-4 else f"{seconds * 1e6:.0f}"


def fastest(seconds, *prefixes):
    return min(time for name, time in seconds.items() if name.startswith(prefixes))


def speed_up(result, rival="torch"):
    return fastest(result["seconds"], rival) / result["seconds"]["distgemm"]


def teraflops(result):
    m, n, k = result["local"]
    return f"{2 * m * n * k / result['seconds']['distgemm'] / 1e12:.0f}"


def times(result, rival):
    return {
        f"{rival} µs": microseconds(fastest(result["seconds"], "torch")),
        "ours µs": microseconds(result["seconds"]["distgemm"]),
        "TFLOP/s": teraflops(result),
    }


def notes_of(names):
    """Each note once, with its shapes unless it holds for the whole file."""
    lines = []
    for name in names:
        results = results_of(name)
        for note in dict.fromkeys(note for result in results for note in result.get("notes", ())):
            shapes = [shape(result) for result in results if note in result["notes"]]
            where = "" if len(shapes) == len(results) else f" at {', '.join(shapes)}"
            lines.append(f"In `{name}`{where}, {note.rstrip('.')}.")
    return lines


def speed_up_table(names, summaries, lead=lambda result: {}):
    """Each file gives a column of speed-ups, and the first also the columns of `lead`."""
    files = {name: results_of(name) for name in names}
    rows = [
        {"M x N x K": shape(same_shape[0])}
        | lead(same_shape[0])
        | {name: f"{speed_up(one):.3f}" for name, one in zip(files, same_shape, strict=True)}
        for same_shape in zip(*files.values(), strict=True)
    ]
    for label, summarise, least_rows in summaries:
        row = dict.fromkeys(rows[0], "") | {"M x N x K": f"**{label}**"}
        for name, results in files.items():
            scored = [speed_up(one) for one in results if one["local"][0] >= least_rows]
            row[name] = f"**{summarise(scored):.3f}**"
        rows.append(row)
    return table(rows)


def local_table(*names):
    return speed_up_table(names, SUMMARIES, lambda result: times(result, "cuBLAS"))


def epilogue_table(*names):
    return speed_up_table(names, SUMMARIES)


def other_shapes_table(name):
    """A row for each layer, and a column for each token count."""
    results, rows = results_of(name), {}
    for result in results:
        m, n, k = result["local"]
        rows.setdefault((n, k), {"N x K": f"{n}x{k}"})[f"M = {m}"] = f"{speed_up(result):.2f}"
    found = [speed_up(result) for result in results]
    summary = f"Geometric mean **{statistics.geometric_mean(found):.3f}**, lowest {min(found):.3f}."
    return f"{table(list(rows.values()))}\n\n{summary}"


def fp8_table(*names):
    return speed_up_table(names, SCORED_SUMMARIES, lambda result: times(result, "cuBLAS"))


def grouped_table(*names):
    rows = [
        {
            "M x N x K": shape(result),
            "groups": str(result["case"]["groups"]),
            "sizes": "skewed" if result["case"]["skew"] else "even",
            **times(result, "torch"),
            "speed-up": f"{speed_up(result):.3f}",
        }
        for name in names
        for result in results_of(name)
    ]
    return table(rows)


def sparse_table(name):
    rows = [
        {
            "M x N x K": shape(result),
            "dense cuBLAS µs": microseconds(result["seconds"]["dense"]),
            **times(result, "cuSPARSELt"),
            "over cuSPARSELt": f"{speed_up(result):.3f}",
            "over dense": f"{speed_up(result, 'dense'):.3f}",
        }
        for result in results_of(name)
    ]
    return table(rows)


def floor(seconds):
    return max(fastest(seconds, "our gemm", "library gemm"), seconds["transfer"])


def baseline(seconds):
    return min(seconds["sequential"], seconds["chunked"])


def distributed_row(result):
    seconds = result["seconds"]
    columns = {
        "ours": "distgemm",
        "our GEMM": "our gemm",
        "cuBLAS": "library gemm",
        "transfer": "transfer",
        "sequential": "sequential",
        "chunked": "chunked",
    }
    return {
        "local M x N x K": shape(result),
        "schedule": result["schedule"],
        **{heading: microseconds(fastest(seconds, name)) for heading, name in columns.items()},
        "/ floor": f"{seconds['distgemm'] / floor(seconds):.3f}",
        "speed-up": f"{baseline(seconds) / seconds['distgemm']:.3f}",
    }


def distributed_tables(name):
    results, parts = results_of(name), []
    for op, same in itertools.groupby(results, lambda result: result["case"]["op"]):
        same = list(same)
        parts.append(f"`{op}`:\n\n{table([distributed_row(result) for result in same])}")
        scored = [result["seconds"] for result in same if result["local"][0] >= SCORED_ROWS]
        if len(scored) > 1:
            ours = statistics.geometric_mean(s["distgemm"] / floor(s) for s in scored)
            theirs = statistics.geometric_mean(baseline(s) / floor(s) for s in scored)
            parts.append(
                f"Geometric mean for M ≥ {SCORED_ROWS}: **{ours:.3f}x the floor**, "
                f"and {theirs:.3f}x for the better baseline."
            )
    errors = [
        abs(result["predicted_seconds"] / result["seconds"]["distgemm"] - 1)
        for result in results
        if result["predicted_seconds"]
    ]
    if errors:
        parts.append(
            f"The cost model's median error on this rig is {statistics.median(errors):.1%}."
        )
    return "\n\n".join(parts)


# By how the first name starts. Any other is a distributed run's.
TABLES = {
    "gemm-": epilogue_table,
    "gemm": local_table,
    "other-shapes": other_shapes_table,
    "fp8": fp8_table,
    "grouped": grouped_table,
    "sparse": sparse_table,
}


def refreshed(page):
    def replace(found):
        names = found[2].split()
        kind = next((kind for kind in TABLES if names[0].startswith(kind)), None)
        text = "\n\n".join([TABLES.get(kind, distributed_tables)(*names), *notes_of(names)])
        return f"{found[1]}\n{text}\n<!-- end -->"

    return re.sub(r"(<!-- results: (.*?) -->).*?<!-- end -->", replace, page, flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text()))
