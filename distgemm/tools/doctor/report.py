"""What the doctor has found. It is saved at every step, so that it outlives a crash."""

import dataclasses
import json
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self

from ... import files

VERSION = 1
_MARGIN = 19


@dataclasses.dataclass(frozen=True)
class Finding:
    """`details` are for the saved report only."""

    status: Literal["ok", "warning", "FAILED"]
    summary: str
    advice: str = ""
    details: Any = None


class Report:
    """Without a `path` it is silent, as on every rank but the first."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.findings: list[dict[str, Any]] = []
        self.unfinished: str | None = None

    @classmethod
    def load(cls, path: Path) -> Self:
        report, saved = cls(path), json.loads(path.read_text())
        report.findings, report.unfinished = saved["findings"], saved["unfinished"]
        return report

    def begin(self, check: str | None) -> None:
        self.unfinished = check
        self._save()

    def add(self, check: str, finding: Finding) -> None:
        self.findings.append({"check": check, **dataclasses.asdict(finding)})
        if self.path is not None:
            advice = textwrap.fill(finding.advice, 100 - _MARGIN)
            text = textwrap.indent(f"{finding.summary}\n{advice}", " " * _MARGIN).strip()
            print(f"{finding.status:9}{check:10}{text}", flush=True)
        self._save()

    def run(self, check: str, findings: Iterable[Finding]) -> None:
        self.begin(check)
        for finding in findings:
            self.add(check, finding)

    def count(self, status: str) -> int:
        return sum(finding["status"] == status for finding in self.findings)

    def conclude(self) -> None:
        self.begin(None)
        if self.path is not None:
            print(
                f"\nFailed: {self.count('FAILED')}. Warnings: {self.count('warning')}. "
                f"The report, to attach to a bug, is {self.path}",
                flush=True,
            )

    def _save(self) -> None:
        if self.path is not None:
            saved = {"version": VERSION, "unfinished": self.unfinished, "findings": self.findings}
            with files.blaming("the report", self.path):
                files.replace(self.path, files.json_bytes(saved))
