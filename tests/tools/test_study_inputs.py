"""How `distgemm study` reads shapes and flags, and what it refuses before anything runs."""

import sys
import zipfile

import pytest

from distgemm.tools.bench.case import Case
from distgemm.tools.study import shape_table
from distgemm.tools.study.layers import Layer, parse_sizes
from distgemm.tools.study.points import points_of
from tests.commands import assert_refused


def read_table(tmp_path, text, encoding="utf-8"):
    (tmp_path / "shapes.csv").write_bytes(text.encode(encoding))
    return shape_table.read_layers(tmp_path / "shapes.csv")


def test_a_range_includes_its_end():
    assert parse_sizes("--m", "512:2048:512") == [512, 1024, 1536, 2048]
    assert parse_sizes("--m", "64, 10:25:10,1:3,64") == [1, 2, 3, 10, 20, 64]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "name,m,n,k\nclé,64,8192,1024\n",
        "Our shapes, March\r\n\r\nK;Name;N;M\r\n;;;\r\n1024;clé;8.192;64,0\r\n\r\n",
        "sep=;\nLayer;M (tokens);n;k;notes\nclé;64;8\xa0192;1024;a, b\nTotal;64;8192;1024",
        'k\tn\tm\tname\r1024\t"8,192"\t64.0\t clé \r',
        '# m, n, k, name\n#1,2,3,old\n64, "8,192", 1.024E+03, clé,,\n# the end, really\n',
    ],
)
def test_shapes_as_people_save_them(tmp_path, text, encoding):
    assert read_table(tmp_path, text, encoding) == [Layer("clé", 64, 8192, 1024)]


def test_a_row_may_name_its_operation_and_names_stay_on_one_line(tmp_path):
    text = 'name,op,m,n,k\n"#1\n\x1b[31mred",GEMM_ALL_REDUCE,1,2,3\n'
    assert read_table(tmp_path, text) == [Layer("#1 red", 1, 2, 3, ("gemm_all_reduce",))]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("title\n\nM,N,K\n1,2,3\n1,big,3", "row 5, column n: 'big' is not a whole number"),
        ("m,n,k\n1,2", "row 2, column k: the cell is empty"),
        ("m,n,k\n#DIV/0!,2,3", "row 2, column m: '#DIV/0!'"),
        ("m,n,k\n0,2,3", "row 2, column m: '0'"),
        ("m,n,k\n1.234,2,3", "row 2, column m: '1.234'"),
        ("m;n;k\n4.000;2;3", "could be 4 or 4000"),
        ("m,n,k\n8.19E+03,2,3", "may have been rounded"),
        ("m,n,k\n8,192,2,3", "row 2 has more cells"),
        ('m,n,k,name\n1,2,3,"up\n4,5,6,down', "row 2 opens a quote that is never closed"),
        ("m,n,k,op\n1,2,3,conv", "row 2, column op"),
        ("m,n,k,M\n1,2,3,4", "more than one column m"),
        ("m,n\n1,2", "row 1 lacks k"),
        ("m,n,k\n\n", "there is no shape"),
    ],
)
def test_a_bad_table_is_refused_before_anything_runs(tmp_path, text, cause):
    (tmp_path / "shapes.csv").write_text(text)
    assert_refused(f"study --shapes {tmp_path}/shapes.csv --out {tmp_path}/out", cause)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("name", ["λ", "λ→β", "Шар", "注意力" * 9, "[red]:smile:"])
def test_a_name_in_any_script_keeps_its_letters(tmp_path, name, encoding):
    assert read_table(tmp_path, f"name,m,n,k\n{name},1,2,3", encoding) == [Layer(name, 1, 2, 3)]


@pytest.mark.parametrize(
    "text",
    [
        "Sizes m, n, k, in words\nM (tokens, in all);N;K\n1;2;3",
        '"M\n(tokens)","N","K","a; b"\n1,2,3,x',
        "m|n|k\n1|2|3" + "\n||" * 50_000,
    ],
    ids=["title", "quotes", "blanks"],
)
def test_other_punctuation_does_not_pass_for_the_delimiter(tmp_path, text):
    assert read_table(tmp_path, text) == [Layer("", 1, 2, 3)]


def test_too_many_rows_are_refused_before_any_is_read(tmp_path):
    (tmp_path / "shapes.csv").write_text("m,n,k\n" + "bad,2,3\n" * 100_000)
    cause = "100000 rows in it, and a study has at most 20000 points"
    assert_refused(f"study --shapes {tmp_path}/shapes.csv --out {tmp_path}/out", cause)


def test_a_workbook_is_not_taken_for_text(tmp_path):
    with zipfile.ZipFile(tmp_path / "shapes.xlsx", "w") as workbook:
        workbook.writestr("xl/workbook.xml", "m,n,k")
    assert_refused(f"study --shapes {tmp_path}/shapes.xlsx --out {tmp_path}/out", "save it as CSV")


def test_points_cover_each_schedule_where_it_applies_and_share_their_cases():
    points = points_of(
        [Layer("", 8, 16, 32)],
        ops=[],
        schedules=["ring", "two-shot", "AllGather1D_TilingCD_RotatingB"],
        dtypes=["float16"],
        scalings=["strong", "weak"],
        measured=[1, 4],
        projected=[],
    )
    assert len(points) == 12
    assert {point.case for point in points} == {Case("gemm", 8, 16, 32, dtype="float16")} | {
        Case(op, m, 16, 32, 4, dtype="float16", schedule=schedule, columns=schedule == "rotate")
        for m in (8, 32)
        for op, schedule in [
            ("gemm_reduce_scatter", "ring"),
            ("gemm_all_reduce", "two-shot"),
            ("all_gather_gemm", "rotate"),
        ]
    }


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ranks 0,2", "--ranks must be from 1 to 128"),
        ("--ranks two", "--ranks must look like"),
        ("--m 8:4:1", "must go up"),
        ("--m 1:99999 --n 8 --k 8", "does each range have a step"),
        ("--m 8 --n 8", "give all of --m, --n and --k"),
        ("--suite gpt-3 --shape 8x8x8", "give only one of"),
        ("--m 8 --shape 8x8x8", "leave --m out"),
        ("--shape 0x8x8", "must be positive"),
        ("--suite square", "no shape of a distributed layer"),
        ("--suite cutlass --op gemm_all_reduce", "--op gemm_all_reduce suits none"),
        ("--op all_gather_gemm --schedule ring", "--schedule ring does not belong"),
        ("--op mlp", "--op must be one of"),
        ("--scaling linear", "--scaling must be one of"),
        ("--dtype bf16,int8", "--dtype must be one of"),
        ("--gpu-memory 0", "--gpu-memory must be positive"),
        ("--project h300", "neither a file nor one of"),
        ("--project h200 --rig scaled", "add --measure-up-to"),
        ("--measure-up-to 2", "needs --project"),
        ("--rig scaled --backend cpu", "needs a CUDA GPU"),
        ("--start-with srun", "must contain {ranks}"),
        ("--start-with 'no-such-launcher {ranks}'", "there is no program"),
        ("--min-efficiency 0.7", "from 1 to 100 percent"),
        ("--timeout 0", "--timeout must be"),
    ],
)
def test_bad_flags_are_refused(tmp_path, flags, cause):
    assert_refused(f"study {flags} --out {tmp_path}/out", cause)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ranks 1,2,4", "4 ranks need 4 GPUs, and this host has 1"),
        ("--rig paced --op gemm_reduce_scatter", "cannot show --op gemm_reduce_scatter"),
        ("--rig scaled --ranks 3", "--ranks must divide M"),
        ("--backend hopper --dtype fp32 --ranks 1", "does not take dtype float32"),
    ],
)
def test_flags_that_one_gpu_cannot_serve(tmp_path, monkeypatch, flags, cause):
    monkeypatch.setattr(sys.modules["distgemm.tools.cli.study"], "visible_gpus", lambda: ["GPU-0"])
    assert_refused(f"study {flags} --out {tmp_path}/out", cause)


def test_under_a_launcher_it_names_the_flag_for_that(tmp_path, monkeypatch):
    for name, value in {"PMI_RANK": "0", "PMI_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert_refused(f"study --out {tmp_path}", "--start-with 'mpirun -n {ranks}'")
