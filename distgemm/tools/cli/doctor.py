"""`distgemm doctor`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ...launch import launched_rank
from ...launch.gpus import visible_gpus
from ...launch.start import start_ranks
from ..doctor import software
from ..doctor.report import Finding, Report
from . import cases as flags


def doctor(
    ranks: flags.Ranks = None,
    report: Annotated[
        Path, typer.Option(metavar="FILE", dir_okay=False, help="Where to save the report.")
    ] = Path("distgemm-doctor.json"),
    operations: Annotated[int, typer.Option(min=1, help="How long to hunt for races.")] = 2000,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for a rank.")] = 60,
    machine: Annotated[
        Path | None,
        typer.Option(metavar="FILE", dir_okay=False, help="Measure a description to project from."),
    ] = None,
    begun: Annotated[bool, typer.Option("--begun", hidden=True)] = False,
) -> None:
    """Check the installation, the links between the GPUs, and every schedule on them."""
    launched = flags.check_ranks(ranks)
    flags.check_positive(timeout=timeout)
    if launched_rank():
        findings = Report(None)
    elif begun:
        findings = Report.load(report)
    else:
        flags.check_outputs(
            report=(report, {"version", "unfinished", "findings"}),
            machine=(machine, {"version", "store_latency_us", "network_latency_us", "source"}),
        )
        findings = Report(report)
        findings.run("versions", software.check_versions())
        findings.run("GPUs", software.check_cuda())

    if launched is None:
        # A description needs a whole GPU for each rank.
        count = ranks or max(len(visible_gpus()), 1 if machine else 2)
        findings = _examine_new_ranks(findings, report, count)
    else:
        from ..doctor.job import examine

        examine(findings, operations, timeout, machine)
        findings.begin(None)
    if not begun:
        findings.conclude()
    if findings.count("FAILED"):
        raise typer.Exit(1)


def _examine_new_ranks(findings: Report, path: Path, count: int) -> Report:
    findings.run("launcher", software.check_launcher(count))
    findings.begin("launcher")
    status = start_ranks(count, ["-m", "distgemm", *sys.argv[1:], "--begun"])
    findings = Report.load(path)
    if findings.unfinished or (status and not findings.count("FAILED")):
        advice = (
            "Look for their own messages above. A rank that was killed may have run out of "
            "memory: see the kernel log."
        )
        summary = f"the ranks ended with status {status}"
        findings.add(findings.unfinished or "exit", Finding("FAILED", summary, advice))
    return findings
