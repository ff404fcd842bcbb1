"""Starts the ranks for each rank count, and again after a case that crashes or hangs them."""

import contextlib
import dataclasses
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ... import files
from ...launch.children import start_child
from ..bench.case import ONE_RANK_RIGS, Case
from . import folder as folders
from . import journal
from .folder import LOG
from .results import Outcome, Study

CAUSE_MARK = "distgemm study failed: "  # a rank prints its exception after this

_WORKER = "distgemm.tools.study.worker"
_POLL_SECONDS = 0.1
_START_SECONDS = 180  # on top of a case's time limit: importing torch from a shared disk is slow
_STOP_SECONDS = 90  # ranks under MPS get 60 to drain


class Interrupted(Exception):
    def __init__(self, number: int) -> None:
        self.status = 128 + number


def parse_launcher(text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise ValueError(f"--start-with {text!r}: {error}") from None
    if "{ranks}" not in text:
        raise ValueError("--start-with must contain {ranks}, as in 'srun --ntasks {ranks}'")
    if shutil.which(words[0]) is None:
        raise ValueError(f"--start-with: there is no program {words[0]!r}")
    return words


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """They end the study between two looks at the journal, and fail no case."""
    noted: list[int] = []
    with contextlib.ExitStack() as handlers:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                before = signal.signal(number, lambda number, _: noted.append(number))
                handlers.callback(signal.signal, number, before)
        yield noted


def _stop(child: subprocess.Popen[bytes]) -> None:
    child.terminate()
    try:
        child.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def _cause(output: str, status: int) -> str:
    """A rank's own exception says more than those of the ranks that it left waiting."""
    lines = list(filter(None, map(files.clean_name, output.splitlines())))
    said = [line.partition(CAUSE_MARK)[2] for line in lines if CAUSE_MARK in line]
    if said:
        return min(said, key=lambda cause: cause.startswith(("DistGemmError", "PeerTimeout")))
    ending = f"signal {-status}" if status < 0 else f"status {status}"
    last = f": {lines[0]}" if len(lines) == 1 else f"; see {LOG}" * bool(lines)
    return f"the ranks ended with {ending}{last}"


@dataclasses.dataclass
class Supervisor:
    """`timeout` is the seconds that one case may take."""

    folder: Path
    study: Study
    timeout: float
    launcher: list[str] | None
    show: Callable[[Case, Outcome], None]

    def measure(self) -> None:
        """Gives every case an outcome, and keeps the folder up to date."""
        with _noting_signals() as signals:
            for ranks in sorted({case.ranks for case in self.study.cases(projected=False)}):
                while self.study.pending(ranks) and not signals:
                    try:
                        self._launch(ranks, signals)
                    finally:
                        folders.save(self.folder, self.study)
            if signals:
                raise Interrupted(signals[0])

    def _command(self, ranks: int) -> list[str]:
        worker = ["-m", _WORKER, str(self.folder.absolute()), str(ranks)]
        if self.launcher is not None:
            words = [word.replace("{ranks}", str(ranks)) for word in self.launcher]
            return [*words, sys.executable, *worker]
        if ranks == 1 or self.study.method.rig in ONE_RANK_RIGS:
            return [sys.executable, *worker]
        return [sys.executable, "-m", "distgemm", "run", "--ranks", str(ranks), *worker]

    def _launch(self, ranks: int, signals: list[int]) -> None:
        # A CPU rank is one core whatever the rank count, or more ranks would add nothing.
        variables = {"OMP_NUM_THREADS": "1", **os.environ}
        if self.study.method.backend == "cpu":
            variables["CUDA_VISIBLE_DEVICES"] = ""
        command = self._command(ranks)
        with (self.folder / LOG).open("a+b", buffering=0) as log:
            log.write(f"$ {shlex.join(command)}\n".encode())
            start, child = log.tell(), start_child(command, variables, log=log)
            try:
                overdue = self._watch(child, signals)
            finally:
                _stop(child)
            met = self._collect()
            log.seek(start)
            cause = overdue or _cause(log.read().decode(errors="replace"), child.returncode)
        if signals:
            return
        pending, rig = self.study.pending(ranks), self.study.method.rig_for(ranks)
        # Ranks that never met have no case in flight, and would do no better with the next.
        for case in pending[:1] if met else pending:
            error = cause if met else f"could not start: {cause}"
            self._take(case, Outcome.of_run(rig, error=error))

    def _watch(self, child: subprocess.Popen[bytes], signals: list[int]) -> str | None:
        """Returns when the ranks have ended, or with the reason for ending them."""
        limit, since, seen = self.timeout + _START_SECONDS, time.monotonic(), 0
        while child.poll() is None and not signals:
            if (length := journal.length(self.folder)) != seen:
                self._collect()
                limit, since, seen = self.timeout, time.monotonic(), length
            elif time.monotonic() - since > limit:
                return f"no result within {limit:g} s"
            time.sleep(_POLL_SECONDS)
        return None

    def _collect(self) -> bool:
        """Takes the journal's new outcomes. Returns whether the ranks have met."""
        contents, study = journal.read(self.folder), self.study
        if contents.environment:
            study.environment = study.environment or contents.environment
            folders.check_alike(self.folder, study.environment, contents.environment)
        for case, outcome in contents.outcomes.items():
            if case not in study.measured:
                self._take(case, outcome)
        return bool(contents.environment)

    def _take(self, case: Case, outcome: Outcome) -> None:
        self.study.measured[case] = outcome
        self.show(case, outcome)
