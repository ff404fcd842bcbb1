"""What each rank of a study runs: `python -m distgemm.tools.study.worker FOLDER RANKS`."""

import contextlib
import dataclasses
import platform
import re
import sys
from pathlib import Path

import torch

from ...launch.hosts import host_id
from .. import VERSION
from ..bench.job import Bench, open_bench
from ..bench.timing import Effort
from . import folder as folders
from . import journal
from .results import Outcome
from .supervisor import CAUSE_MARK


def _processor() -> str:
    """bench's name for a CPU would let a study resume on any other."""
    name = platform.machine()
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = found[1]
    return f"CPU ranks on {name}, OMP_NUM_THREADS={torch.get_num_threads()}"


def _distinct(bench: Bench, text: str) -> list[str]:
    """Each rank's text, without repeats."""
    return sorted({each.decode() for each in bench.group.runtime.agreement.exchange(text.encode())})


def _environment(bench: Bench) -> dict[str, str]:
    on_gpu = bench.group.device.type == "cuda"
    own = {
        "hardware": str(bench.setting["hardware"]) if on_gpu else _processor(),
        "distgemm": VERSION,
        "torch": str(torch.__version__),
        "python": ".".join(platform.python_version_tuple()[:2]),
    }
    if on_gpu:
        own["cuda"] = str(torch.version.cuda)
    return {key: " and ".join(_distinct(bench, value)) for key, value in own.items()}


def _say_cause(error: Exception) -> None:
    sys.stderr.write(f"\n{CAUSE_MARK}{type(error).__name__}: {' '.join(str(error).split())}\n")
    sys.stderr.flush()


def main(folder: Path, ranks: int) -> None:
    study = folders.load(folder)
    method, cases = study.method, study.pending(ranks)
    effort = Effort(method.iterations, method.warmup_iterations, method.rounds)
    with contextlib.ExitStack() as stack:
        try:
            # A rig needs a peer to imitate, even to lend its SMs to a local GEMM.
            opening = open_bench(max(2, ranks), effort, method.rig_for(ranks), method.backend)
            bench = stack.enter_context(opening)
            group, agreement = bench.group, bench.group.runtime.agreement
            if group.size != ranks and not (ranks == 1 and method.rig == "scaled"):
                raise ValueError(f"{ranks} ranks were asked for, but {group.size} met")
            environment, hosts = _environment(bench), len(_distinct(bench, host_id()))
            if group.rank == 0:
                journal.begin(folder, environment)
            # On other hardware nothing is measured, and the supervisor says why.
            for case in cases if study.environment in ({}, environment) else ():
                agreement.confirm(None)  # so that a crash is blamed on this case, not the last
                result = dataclasses.asdict(bench.measure(case))
                if group.rank == 0:
                    journal.record(folder, case, Outcome.of_bench(result, bench.setting, hosts))
                bench.free_memory()
            agreement.confirm(None)
        except Exception as error:
            _say_cause(error)  # before the group closes, which makes the other ranks fail too
            raise


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
