import os
import shutil
import tempfile

import pytest

from distgemm.launch.gpus import visible_gpus
from tests.jobs import Case
from tests.ranks import STARTUP

# These mostly wait. At the end, where their names would put them, the cores would stand idle.
RUN_FIRST = ("test_study_runs.py", "test_serve_lifecycle.py")


def pytest_configure(config):
    # Set in the environment, not by a fixture, so that collection and started ranks see it too.
    if "DISTGEMM_CACHE_DIR" not in os.environ:
        cache = os.environ["DISTGEMM_CACHE_DIR"] = tempfile.mkdtemp(prefix="distgemm-cache-")
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
    if not visible_gpus():
        spare_the_cores()


def spare_the_cores():
    """With CPU ranks, processor time is what limits the suite."""
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([*paths, str(STARTUP)]))
    # Idle threads would spin on a core that another test's ranks are waiting for.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    # torch.compile would build and run a probe for each of the processor's vector extensions.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in RUN_FIRST)
    gpu_tests = [item for item in items if item.get_closest_marker("gpu")]
    if gpu_tests and (reason := reason_to_skip_gpu_tests()):
        for item in gpu_tests:
            item.add_marker(pytest.mark.skip(reason=reason))


def pytest_collection_finish(session):
    for item in session.items:
        for value in item.callspec.params.values() if hasattr(item, "callspec") else ():
            if isinstance(value, Case):
                value.job.selected.append(value)


def reason_to_skip_gpu_tests():
    if not visible_gpus():
        return "needs a CUDA GPU, and none is visible"
    import torch

    return None if torch.version.cuda else "needs a CUDA build of torch"
