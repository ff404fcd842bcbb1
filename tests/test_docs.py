"""The manual's examples run, its commands and sample files are accepted, and its links hold."""

import re
import shlex

import pytest
import typer

import distgemm as dg
from distgemm.gemms.hopper import tuning
from distgemm.gemms.hopper.choice import ranked
from distgemm.spec.activations import ACTIVATIONS
from distgemm.tools import machine
from distgemm.tools.cli import app
from distgemm.tools.study.shape_table import read_layers
from tests.commands import output_of
from tests.jobs import Job
from tests.manual import BLOCK, PAGES, blocks, script_of
from tests.ranks import ROOT

TOOLS = ROOT / "docs" / "tools.md"
COMMANDS = [
    found.partition(" #")[0].strip(" &")
    for page in PAGES
    for block in blocks(page, "sh")
    for found in re.findall(r"\bdistgemm (.*)", block)
]
each_page = pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda p: p.stem)


@pytest.mark.parametrize(
    "case", Job(2).cases("manual", [page.stem for page in PAGES if script_of(page)])
)
def test_the_examples_run(case):
    output, _ = case.run()
    if case.name == "guide":
        losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
        assert losses[-1] < losses[0]


@pytest.mark.parametrize("line", COMMANDS)
def test_the_commands_are_accepted(line, tmp_path, monkeypatch):
    """Those that start ranks or need a GPU are only parsed. Their own tests run them."""
    monkeypatch.chdir(tmp_path)
    name, *arguments = shlex.split(line)
    if name == "explain" or "--project" in arguments:
        (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")
        assert ("for prefill" if name == "study" else "predicted") in output_of(line)
    else:
        typer.main.get_command(app).commands[name].make_context(name, arguments)


def test_the_sample_files_are_read(tmp_path):
    def saved(text):
        (path := tmp_path / "sample").write_text(text)
        return path

    (shapes,), (description, winners) = blocks(TOOLS, "csv"), blocks(TOOLS, "json")
    assert [(row.name, row.k) for row in read_layers(saved(shapes))] == [
        ("qkv", 8192),
        ("down", 28672),
    ]
    assert machine.load(saved(description)).link_gb_per_s == 370
    ((case, tiling),) = tuning.read(saved(winners)).items()
    assert tiling in [config.tiling for config in ranked(case.variant, case.shape, case.sms)]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}


@each_page
def test_links_and_paths_lead_somewhere(page):
    text = BLOCK.sub("", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https:)([^#)]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)
    folders = "distgemm|kernels|schedules|launch|tests|benchmarks|examples"
    for path in re.findall(rf"`((?:{folders})/[\w./]*)`", text):
        assert (ROOT / path).exists()


def test_the_code_names_only_pages_that_exist():
    for folder in ("distgemm", "kernels", "schedules", "launch", "tests", "benchmarks", "examples"):
        for path in (ROOT / folder).rglob("*"):
            if path.suffix in (".py", ".sh", ".cu", ".cuh", ".jinja"):
                for page in re.findall(r"docs/[\w-]+\.md", path.read_text()):
                    assert (ROOT / page).exists(), path


def test_every_public_name_is_described():
    words = set(re.findall(r"\w+", "".join(page.read_text() for page in PAGES)))
    assert {*dg.__all__, *dg.nn.__all__, *filter(None, ACTIVATIONS)} - words == set()
