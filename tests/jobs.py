"""Runs many cases in one launch of the ranks, each under a pytest id of its own.

A program in tests/programs/ runs the cases that its command line names:

    for case in chosen(CASES):
        with reported(case.__name__):
            case(group)

A test lists them, and the first to run launches the job for all that pytest has selected:

    @pytest.mark.parametrize("case", Job(3).cases("program", program.CASES))
    def test_on_three_ranks(case):
        case.run()

A failure leaves the ranks out of step, so it ends the launch, and the later cases get a new one.
"""

import contextlib
import io
import itertools
import json
import os
import runpy
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

import pytest

from distgemm.launch import launched_rank
from tests.ranks import PROGRAMS, Overrun, run_python, run_ranks

FOLDER_VARIABLE = "TEST_FOLDER"  # new for each launch; cases may keep their own files there too


class Job:
    """`ranks` None means plain python. `flags` go to each program, and `options` to `run_ranks`."""

    def __init__(self, ranks, *flags, environment=None, **options):
        self.ranks, self.flags, self.options = ranks, flags, options
        self.environment = environment or {}
        self.selected = []  # by conftest.py
        self.outputs, self.failures = {}, {}

    def cases(self, program, cases):
        """Parameters for pytest. `program` is a script's stem, and a case is a function or name."""
        gpus = self.options.get("gpus")
        words = [self.ranks, self.options.get("launcher"), gpus and "gpu"]
        words += [f"{name}={value}" for name, value in self.environment.items()]
        label = "".join(f"{word}-" for word in words if word)
        marks = [pytest.mark.gpu] if gpus else []
        names = (getattr(case, "__name__", case) for case in cases)
        listed = (Case(self, str(program), name) for name in names)
        return [pytest.param(case, id=label + case.label, marks=marks) for case in listed]

    def launch(self, cases, environment):
        """Records the outcome of the first of `cases`, and of the others up to any failure."""
        commands = [
            [str(PROGRAMS / f"{program}.py"), *self.flags, *(case.name for case in run)]
            for program, run in itertools.groupby(cases, lambda case: case.program)
        ]
        with tempfile.TemporaryDirectory() as folder:
            environment = {**self.environment, **environment, FOLDER_VARIABLE: folder}
            ending = self._run(["-m", __name__, json.dumps(commands)], environment)
            for index, case in enumerate(cases):
                paths = [Path(folder, f"{case.label}.{rank}") for rank in range(self.ranks or 1)]
                reports = [json.loads(path.read_text()) if path.exists() else {} for path in paths]
                if not all(report.get("state") == "passed" for report in reports):
                    # A program that fails in setting up would do so again for each of its cases.
                    lost = [other for other in cases[index:] if other.program == case.program]
                    text = _describe(reports) + (ending or "The job ended with status 0.")
                    self.failures |= dict.fromkeys([case] if any(reports) else lost, text)
                    return
                self.outputs[case] = [report["output"] for report in reports]
        if ending:
            self.failures[cases[-1]] = f"This case, the last of its launch, passed. {ending}"

    def _run(self, arguments, environment):
        """Says what was wrong with the job's ending, if anything."""
        try:
            if self.ranks is None:
                job = run_python(arguments, environment=environment, **self.options)
            else:
                job = run_ranks(self.ranks, arguments, environment=environment, **self.options)
        except Overrun as overrun:
            return f"The job was {overrun}"
        return job.returncode and f"The job ended with status {job.returncode}:\n{job.stderr}"


class Case(NamedTuple):
    job: Job
    program: str
    name: str

    @property
    def label(self):
        return f"{Path(self.program).name}.{self.name}"

    def run(self, **environment):
        """Fails the test unless the case passes on every rank. Returns what each rank printed.

        `environment` is for values from fixtures, and must be the same for all cases of a job.
        """
        job = self.job
        ended = job.outputs.keys() | job.failures.keys()
        if self not in ended:
            waiting = dict.fromkeys([self, *job.selected])
            job.launch([case for case in waiting if case not in ended], environment)
        if self in job.failures:
            pytest.fail(job.failures[self], pytrace=False)
        return job.outputs[self]


def _describe(reports):
    return "".join(
        f"--- rank {rank} {report.get('state', 'never began')}\n{report.get('output', '')}"
        for rank, report in enumerate(reports)
    )


def chosen(cases):
    """The functions that the command line names, in its order, or else all of them."""
    by_name = {case.__name__: case for case in cases}
    return [by_name[word] for word in sys.argv[1:] if not word.startswith("--")] or list(cases)


@contextlib.contextmanager
def reported(name):
    """Leaves this rank's outcome and output where the test finds them, if a test started it."""
    if FOLDER_VARIABLE not in os.environ:
        yield
        return
    label = f"{Path(sys.argv[0]).stem}.{name}"
    path, output = (
        Path(os.environ[FOLDER_VARIABLE], f"{label}.{launched_rank() or 0}"),
        io.StringIO(),
    )

    def report(state):
        # Renamed into place, because the launcher may kill this rank at any moment.
        draft = path.with_name(f"{path.name}.draft")
        draft.write_text(json.dumps({"state": state, "output": output.getvalue()}))
        draft.replace(path)

    report("did not finish this case")
    try:
        with contextlib.redirect_stdout(output):
            yield
    except BaseException:
        traceback.print_exc(file=output)
        report("failed")
        raise
    report("passed")


if __name__ == "__main__":
    # In one process, so that the ranks import torch only once.
    for command in json.loads(sys.argv[1]):
        sys.argv = command
        runpy.run_path(command[0], run_name="__main__")
