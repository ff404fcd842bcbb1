"""Runs the `distgemm` command in this process, which spares a test the import of torch."""

import contextlib
import io
import shlex
import subprocess
import sys
from unittest import mock

from distgemm.tools.cli import main


def run_command(line):
    """Returns a CompletedProcess with text output."""
    arguments, stdout, stderr = ["distgemm", *shlex.split(line)], io.StringIO(), io.StringIO()
    status = 0
    with (
        mock.patch.object(sys, "argv", arguments),
        mock.patch.object(sys, "excepthook", sys.excepthook),  # typer replaces it
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as ending:
            status = ending.code
    return subprocess.CompletedProcess(arguments, status, stdout.getvalue(), stderr.getvalue())


def output_of(line):
    result = run_command(line)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_refused(line, cause):
    result = run_command(line)
    assert result.returncode == 2, result.stdout
    (message,) = result.stderr.splitlines()
    assert message.startswith("distgemm: error: ")
    assert cause in message
