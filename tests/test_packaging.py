"""What the wheel installs."""

import email
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
from packaging.requirements import Requirement

from tests.ranks import ROOT

LINKED_FOLDERS = ("kernels", "schedules", "launch")


def build(kind, source):
    program = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=source, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    (archive,) = (source / "dist").iterdir()
    return archive


@pytest.fixture(scope="module", params=["from the checkout", "from the sdist"])
def wheel(request, tmp_path_factory):
    # Built in a copy, so that the checkout gains no build folder and no stale one is packed.
    source = tmp_path_factory.mktemp("source")
    for folder in ("distgemm", "tests", *LINKED_FOLDERS):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    if request.param == "from the sdist":
        unpacked = tmp_path_factory.mktemp("sdist")
        with tarfile.open(build("sdist", source)) as sdist:
            sdist.extractall(unpacked, filter="data")
        (source,) = unpacked.iterdir()
    with zipfile.ZipFile(build("wheel", source)) as archive:
        yield archive


def test_there_is_one_import_name(wheel):
    top_level = {name.partition("/")[0] for name in wheel.namelist()}
    assert {name for name in top_level if not name.endswith(".dist-info")} == {"distgemm"}


def test_every_source_file_is_included(wheel):
    expected = {"distgemm/py.typed"}
    for folder in ("distgemm", *LINKED_FOLDERS):
        base = ROOT if folder == "distgemm" else ROOT / "distgemm"
        files = (path for path in (base / folder).rglob("*") if path.is_file())
        expected |= {str(path.relative_to(ROOT)) for path in files if path.suffix != ".pyc"}
    assert {"cu", "cuh"} <= {name.rpartition(".")[2] for name in expected}
    assert expected - set(wheel.namelist()) == set()


@pytest.mark.parametrize("bindings", ["12.9.4", "13.0.3"])
def test_it_installs_beside_the_bindings_that_torchs_cuda_builds_need(wheel, bindings):
    (metadata,) = (name for name in wheel.namelist() if name.endswith("METADATA"))
    lines = email.message_from_bytes(wheel.read(metadata)).get_all("Requires-Dist")
    needed = {each.name: each.specifier for each in map(Requirement, lines) if not each.marker}
    assert bindings in needed["cuda-bindings"]
    assert not [name for name in needed if name.startswith("nvidia-")]  # each is for one CUDA


def test_the_command_is_installed(wheel):
    (entry_points,) = (name for name in wheel.namelist() if name.endswith("entry_points.txt"))
    assert "distgemm = distgemm.tools.cli:main" in wheel.read(entry_points).decode()
