"""jedic doctor"""

from pathlib import Path
from typing import Optional

import typer
from typing_extensions import Annotated

from jedic.cli import output
from jedic.errors import JedicError, listed


def command(
    report: Annotated[
        Optional[Path],
        typer.Option(
            metavar="FILE",
            help="Test jedic's predictions on this Jetson for ten minutes, and write them as JSON.",
        ),
    ] = None,
) -> None:
    """Show this machine's board, libraries and devices, and how to fix what is missing."""
    from jedic.doctor import examine

    findings = list(examine())
    width = max(len(finding.subject) for finding in findings) + 2
    for finding in findings:
        output.say(f"{finding.subject:{width}}{finding.state}")
        for fix in finding.fixes:
            output.say(f"{'':{width}}  {fix}")
    if blocking := [finding.subject for finding in findings if finding.blocks]:
        raise JedicError(f"this board cannot run bundles until this is fixed: {listed(blocking)}.")
    if report is not None:
        _report(report)


def _report(path: Path) -> None:
    from jedic.doctor.board_report import SECTIONS, write_report

    with output.progress() as progress:
        report = write_report(path, progress)
    output.say(f"\nWrote {path}.")
    for section in SECTIONS:
        if entries := getattr(report, section):
            others = [entry["id"] for entry in entries if not entry["agrees"]]
            tally = f"{len(entries) - len(others)} of {len(entries)} as predicted"
            output.say(f"  {section}: {tally}" + (f"; not {listed(others)}" if others else ""))
    for failure in report.failures:
        output.say(f"  {failure['id']} failed: {failure['reason']}")
    if report.not_run:
        output.say(f"Time ran out with {len(report.not_run)} to go. The same command carries on.")
